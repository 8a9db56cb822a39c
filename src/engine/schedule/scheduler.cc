#include "engine/schedule/scheduler.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include "backend/batch.h"
#include "engine/schedule/prompt_order.h"
#include "model/plan.h"

namespace hadal {
namespace {

// A decode step's end is seen while the next is in flight, and each may verify a full set of drafts
// and make more. The rings must still hold what the sequence needs to go on from that end.
static_assert(3 * kMaxDecodeRows <= kRingSlack && 3 * kMaxDecodeRows <= kOvershootTokens);

// After a slow step, those who are reading get this share of its time alone.
constexpr double kReadersShare = 0.1;
// Trying a prompt takes time in proportion to its length.
constexpr int kMostRefusalsInAStep = 2;

int PagesFor(int num_tokens) { return CeilDiv(num_tokens, kPageTokens); }

bool WillDecode(const Sequence& sequence) {
  return !sequence.running.prefilling() && sequence.NeedsStep();
}

void AskForSample(const Sequence& sequence, Step& step) {
  step.logprobs = std::max(step.logprobs, sequence.request().logprobs);
  if (sequence.request().constraint != nullptr) step.constrained = true;
}

}  // namespace

Scheduler::Scheduler(const StepLimits& limits, PageCache& cache, const DraftPolicy& draft_policy,
                     Dock* dock, int group)
    : limits_(limits),
      cache_(cache),
      exporter_(cache, dock, group),
      publisher_(cache, exporter_),
      importer_(cache, publisher_, dock, group),
      draft_policy_(draft_policy),
      slots_(cache, limits.max_sequences) {
  HADAL_CHECK(cache.options().num_pages >= PagesFor(limits.context_length + kOvershootTokens));
}

void Scheduler::Add(RequestId id, Request request, PageRoutes routes, Clock::time_point arrival) {
  auto sequence = std::make_unique<Sequence>(id, std::move(request), arrival);
  sequence->turn.number = num_added_++;
  sequence->source = std::move(routes.source);
  exporter_.Open(*sequence, std::move(routes.sinks));
  Wait(std::move(sequence));
}

void Scheduler::Wait(std::unique_ptr<Sequence> sequence) {
  const int matched = cache_.MatchedTokens(sequence->tokens(), sequence->request().cache_salt);
  sequence->turn.uncached_tokens =
      sequence->length() - std::max(matched, Importer::TokensOnOffer(*sequence));
  waiting_.push_back(std::move(sequence));
}

void Scheduler::Cancel(RequestId id) {
  const auto cancel_in = [&](auto& sequences) {
    const auto found = std::ranges::find(sequences, id, &Sequence::id);
    if (found == sequences.end()) return;
    (*found)->Finish(FinishReason::kCancelled);
    Retire(**found);
  };
  cancel_in(running_);
  cancel_in(waiting_);
}

void Scheduler::FlushCache() {
  slots_.DropTails();
  while (exporter_.GiveWay(Exporter::Need::kToGoOn)) {
  }
  cache_.Flush();
}

void Scheduler::MovePages() {
  for (const auto& [sequence, cached_tokens] : importer_.Land(totals_)) {
    Begin(*sequence, cached_tokens);
  }
  exporter_.Pump();
}

void Scheduler::Retire(Sequence& sequence) {
  events_.push_back({sequence.id(), sequence.TakeEvent()});
  if (sequence.is_running()) {
    Vacate(sequence);
  } else {
    exporter_.Leave(sequence);
    waiting_.erase(std::ranges::find(waiting_, &sequence, &std::unique_ptr<Sequence>::get));
  }
}

void Scheduler::Preempt(Sequence& sequence) {
  Wait(Vacate(sequence));
  ++totals_.preemptions;
}

bool Scheduler::HasPrompts() const {
  return (!waiting_.empty() && slots_.num_free() > 0) ||
         std::ranges::any_of(running_, &RunningState::wants_chunk, &Sequence::running);
}

std::optional<int> Scheduler::ChooseDepth() {
  const int load = std::min<int>(running_.size() + waiting_.size(), limits_.max_sequences);
  if (load == 0) return std::nullopt;
  const int max_depth = std::min(limits_.max_drafts, limits_.max_decode_rows / load - 1);
  return draft_policy_.ChooseDepth(NumInSteps(), max_depth);
}

Step Scheduler::Schedule(int depth) {
  Step step{.depth = depth, .least_chance = draft_policy_.LeastChance(NumInSteps(), depth)};
  Flight flight{.depth = step.depth};

  ShareOut();
  const int64_t preemptions = totals_.preemptions;
  MakeRoomToDecode(step.depth);
  const bool may_admit = totals_.preemptions == preemptions;

  std::vector<Sequence*> failed;
  for (const auto& sequence : running_) {
    if (!WillDecode(*sequence)) continue;
    if (sequence->MasksAreReady(step.depth)) {
      AddDecode(*sequence, step, flight);
    } else if (sequence->finished()) {
      failed.push_back(sequence.get());
    }
  }
  for (Sequence* sequence : failed) Retire(*sequence);
  AddChunks(may_admit, step, flight);
  if (step.empty()) return step;

  for (const auto& sequence : running_) {
    PageCache::Lease& lease = sequence->running.lease;
    if (const int first = lease.TakeFirstChanged(); first < std::ssize(lease.pages())) {
      step.page_updates.push_back({sequence->running.slot, first, lease.pages().subspan(first)});
    }
  }
  if (step.depth > 0) step.position_limit += kMaxDecodeRows;  // For the drafter's own rows.
  flights_.push_back(std::move(flight));
  return step;
}

// Of the lowest priority, the youngest of those with most siblings. So the oldest of the highest
// always gets on.
Sequence& Scheduler::FirstToGiveWay() const {
  return **std::ranges::max_element(running_, {}, [&](const auto& sequence) {
    return std::tuple(sequence->request().priority, siblings_.Of(*sequence), sequence->turn.number);
  });
}

// When there is no room, a request with many choices gives one up for a request with fewer.
void Scheduler::ShareOut() {
  const bool is_full = std::exchange(lacked_pages_, false) || slots_.num_free() == 0;
  if (!is_full || siblings_.empty() || waiting_.empty()) return;
  const auto standing = [&](const auto& sequence) {
    return std::pair(sequence->request().priority, siblings_.Of(*sequence));
  };
  const auto [priority, num_siblings] = standing(*std::ranges::min_element(waiting_, {}, standing));
  Sequence* giver = nullptr;
  for (const auto& sequence : running_) {
    if (sequence->request().priority < priority || siblings_.Of(*sequence) <= num_siblings)
      continue;
    if (giver == nullptr || standing(sequence) >= standing(giver)) giver = sequence.get();
  }
  if (giver != nullptr) Preempt(*giver);
}

void Scheduler::MakeRoomToDecode(int depth) {
  for (size_t i = 0; i < running_.size();) {
    RunningState& running = running_[i]->running;
    const int written = running.length_bound() + (depth + 1) + depth;
    if (!WillDecode(*running_[i]) || cache_.Grow(running.lease, PagesFor(written))) {
      ++i;
    } else if (!slots_.DropTails() && !exporter_.GiveWay(Exporter::Need::kToGoOn)) {
      Preempt(FirstToGiveWay());
      i = 0;
    }
  }
}

// Short prompts get a step without the long ones, which would hold back their first tokens.
void Scheduler::AddChunks(bool may_admit, Step& step, Flight& flight) {
  std::vector<Sequence*> prompts, served, failed;
  for (const auto& sequence : running_) {
    if (sequence->running.wants_chunk()) prompts.push_back(sequence.get());
  }
  if (slots_.num_free() > 0) {
    for (const auto& sequence : waiting_) prompts.push_back(sequence.get());
  }
  PromptOrder order(std::move(prompts), siblings_);
  const bool is_alone = running_.size() + waiting_.size() == 1;
  const int whole =
      std::min(limits_.max_prefill_tokens, is_alone ? INT_MAX : limits_.most_beside_others);
  const bool readers_turn = readers_seconds_ > 0 && !step.decode_slots.empty();
  int taken = 0;
  int refusals = 0;
  // The pages that one lacks are not for those with more siblings.
  int most_siblings = std::numeric_limits<int>::max();
  for (Sequence* sequence : order.sequences()) {
    if (taken == whole) break;
    const bool is_long = sequence->TokensToCompute() > whole / 4;
    if (is_long && (readers_turn || (taken > 0 && taken <= whole / 8))) continue;
    if (!sequence->is_running()) {
      if (!may_admit || slots_.num_free() == 0 || siblings_.Of(*sequence) > most_siblings) continue;
      if (importer_.IsLoadingPrefixOf(*sequence)) continue;
      if (!sequence->MasksAreReady(0)) {
        if (sequence->finished()) failed.push_back(sequence);
        continue;
      }
      if (!Admit(*sequence)) {
        may_admit = !order.IsOverdue(*sequence) && ++refusals < kMostRefusalsInAStep;
        most_siblings = siblings_.Of(*sequence);
        lacked_pages_ = true;
        continue;
      }
    }
    if (sequence->running.wants_chunk()) taken += AddChunk(*sequence, whole - taken, step, flight);
    served.push_back(sequence);
  }
  order.Served(served);
  for (Sequence* sequence : failed) Retire(*sequence);
}

// A sequence gets the pages for its whole prompt at once, so that no prefill stalls half done.
bool Scheduler::Admit(Sequence& sequence) {
  RunningState& running = sequence.running;
  const auto [first_unscored, end_unscored] = sequence.UnscoredPositions();
  const PageCache::Claim claim = {
      .tokens = sequence.tokens(),
      .salt = sequence.request().cache_salt,
      .max_reused_tokens = first_unscored < end_unscored ? first_unscored : sequence.length() - 1,
      .num_pages = PagesFor(sequence.length() + limits_.max_drafts),
      .spare_pages = static_cast<int>(running_.size())};
  std::optional<PageCache::Hit> hit;
  while (!(hit = slots_.Enter(sequence, claim))) {
    if (!exporter_.GiveWay(Exporter::Need::kToStart)) return false;
  }

  siblings_.Enter(sequence);
  running.prefill_end = sequence.length();
  running.num_computed = hit->reused_tokens;
  running.kept_snapshot = running.lease.num_shared() * kPageTokens;
  running.branch_point = hit->matched_tokens;
  exporter_.Follow(sequence);
  if (!importer_.Start(sequence, claim.max_reused_tokens)) Begin(sequence, hit->reused_tokens);
  const auto found = std::ranges::find(waiting_, &sequence, &std::unique_ptr<Sequence>::get);
  running_.push_back(std::move(*found));
  waiting_.erase(found);
  return true;
}

void Scheduler::Begin(Sequence& sequence, int cached_tokens) {
  if (!sequence.Begin(cached_tokens)) return;
  totals_.prompt_tokens += sequence.length();
  totals_.cached_tokens += cached_tokens;
}

void Scheduler::AddDecode(Sequence& sequence, Step& step, Flight& flight) {
  RunningState& running = sequence.running;
  flight.decodes.push_back({&sequence, std::min(running.num_drafts, step.depth)});
  running.num_drafts = step.depth;
  running.rows_in_flight += step.depth + 1;
  ++running.samples_in_flight;

  step.decode_slots.push_back(running.slot);
  step.position_limit = std::max(step.position_limit, running.length_bound());
  AskForSample(sequence, step);
}

// Returns the number of tokens that it took from the budget.
int Scheduler::AddChunk(Sequence& sequence, int budget, Step& step, Flight& flight) {
  RunningState& running = sequence.running;
  const int begin = running.num_computed;
  const int end = publisher_.ChunkEnd(sequence, budget);
  const auto [first_unscored, end_unscored] = sequence.UnscoredPositions();
  const int first_scored = std::clamp(first_unscored, begin, end);
  if (limits_.skips_upper_layers) running.needed_from = publisher_.NeededFrom(sequence);
  const PrefillChunk chunk{.slot = running.slot,
                           .first_position = begin,
                           .num_tokens = end - begin,
                           .tokens = sequence.tokens(),
                           .first_scored = first_scored - begin,
                           .num_scored = std::clamp(end_unscored, first_scored, end) - first_scored,
                           .needed_from = running.needed_from};

  if (!std::exchange(running.has_started, true)) {
    step.starts.push_back({running.slot, &sequence.request(), sequence.tokens()});
  }
  running.num_computed = end;
  if (chunk.is_last()) {
    running.num_drafts = step.depth;
    ++running.samples_in_flight;
    AskForSample(sequence, step);
  }
  if (chunk.num_scored > 0) {
    step.prompt_logprobs = std::max(step.prompt_logprobs, *sequence.request().prompt_logprobs);
  }
  step.position_limit = std::max(step.position_limit, end);
  step.chunks.push_back(chunk);
  flight.prefills.push_back({&sequence, chunk.num_tokens, chunk.num_scored, chunk.is_last()});
  return chunk.num_tokens;
}

void Scheduler::MaskSamples(SampleMasks& masks) {
  HADAL_CHECK(flights_.size() == 1);
  const Flight& flight = flights_.front();
  int row = 0;
  const auto mask = [&](Sequence* sequence, int depth) {
    if (sequence != nullptr && !sequence->MaskSamples(row, depth, masks)) Preempt(*sequence);
    row += depth + 1;
  };
  for (const Flight::Decode& decode : flight.decodes) mask(decode.sequence, flight.depth);
  for (const Flight::Prefill& prefill : flight.prefills) {
    if (prefill.is_last) mask(prefill.sequence, 0);
  }
}

// What a chunk writes is final once it is launched. Publishing it now lets the very next step
// reuse it, and keeps it if the request is cancelled.
void Scheduler::Launched() {
  int new_pages = 0;
  for (const Flight::Prefill& prefill : flights_.back().prefills) {
    if (prefill.sequence != nullptr) publisher_.PublishChunk(*prefill.sequence, prefill.num_tokens);
    new_pages += PagesFor(prefill.num_tokens);
  }
  if (new_pages > 0) exporter_.Pump(new_pages);
}

// What a failed chunk wrote has been published, and others may have taken it up. So then everyone
// starts again, from an empty cache.
void Scheduler::EndFailedRows(const StepFailure& failure) {
  const Flight& flight = flights_.front();
  int row = 0;
  const auto end_if_failed = [&](Sequence* sequence, int num_rows) {
    const int first = std::exchange(row, row + num_rows);
    const bool failed = !failure.rows || std::ranges::any_of(*failure.rows, [&](int one) {
      return one >= first && one < row;
    });
    if (failed && sequence != nullptr) {
      sequence->Abort(Error(ErrorCode::kUnavailable, failure.message));
      Retire(*sequence);
    }
    return failed;
  };
  for (const Flight::Decode& decode : flight.decodes)
    end_if_failed(decode.sequence, flight.depth + 1);
  bool spoils_cache = false;
  for (const Flight::Prefill& prefill : flight.prefills) {
    spoils_cache |= end_if_failed(prefill.sequence, prefill.num_tokens);
  }
  if (!spoils_cache) return;
  exporter_.Spoil();
  while (!running_.empty()) Preempt(*running_.back());
  FlushCache();
}

void Scheduler::Complete(const StepOutput& output) {
  if (output.failure) EndFailedRows(*output.failure);
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  ++totals_.steps;
  if (flight.prefills.empty()) {
    readers_seconds_ -= output.seconds;
  } else if (output.seconds > limits_.slow_step_seconds && HasPrompts()) {
    readers_seconds_ = kReadersShare * output.seconds;
  }

  const int num_decodes = static_cast<int>(flight.decodes.size());
  for (int i = 0; i < num_decodes; ++i) {
    if (flight.decodes[i].sequence != nullptr) {
      CompleteDecode(flight.decodes[i], output, i, flight.depth);
    }
  }
  int sample_row = num_decodes * (flight.depth + 1);
  int score_row = 0;
  for (const auto& [sequence, num_tokens, num_scored, is_last] : flight.prefills) {
    totals_.prefill_tokens += num_tokens;
    if (sequence != nullptr) {
      sequence->AddPromptScores(output.prompt_scores, score_row, num_scored);
      if (is_last) {
        sequence->AddSample(output, sample_row);
        Report(*sequence, output);
      }
    }
    score_row += num_scored;
    if (is_last) ++sample_row;
  }
}

void Scheduler::CompleteDecode(const Flight::Decode& decode, const StepOutput& output, int index,
                               int depth) {
  Sequence& sequence = *decode.sequence;
  RunningState& running = sequence.running;
  const int num_kept = output.num_kept[index];
  HADAL_CHECK(num_kept >= 1 && num_kept <= depth + 1, "{} samples kept", num_kept);
  for (int i = 0; i < num_kept && !sequence.finished(); ++i) {
    sequence.AddSample(output, index * (depth + 1) + i);
  }
  // The device's length counts samples past the end too, which matters to the rings.
  running.num_computed += num_kept;
  running.rows_in_flight -= depth + 1;

  if (decode.num_drafts > 0) {
    const int num_accepted = std::min(num_kept - 1, decode.num_drafts);
    const int num_verified = output.num_verified != nullptr ? output.num_verified[index] : depth;
    draft_policy_.Observe(decode.num_drafts, num_verified, num_accepted);
    ++totals_.drafts;
    totals_.draft_tokens += decode.num_drafts;
    totals_.accepted_tokens += num_accepted;
  }
  Report(sequence, output);
}

// Ends a sequence's part in a step that gave it samples.
void Scheduler::Report(Sequence& sequence, const StepOutput& output) {
  sequence.KeepDrafts(output);
  --sequence.running.samples_in_flight;
  publisher_.Publish(sequence, sequence.running.num_computed);
  events_.push_back({sequence.id(), sequence.TakeEvent()});
  totals_.generated_tokens += std::ssize(events_.back().event.tokens);
  if (!sequence.finished()) return;
  Vacate(sequence, true);
}

// Takes a running sequence out of its slot. What it has in flight is dropped; samples depend only
// on the seed and the position, so a preempted sequence draws the same ones again.
std::unique_ptr<Sequence> Scheduler::Vacate(Sequence& sequence, bool keeps_tail) {
  const auto forget = [&](auto& entries) {
    for (auto& entry : entries) {
      if (entry.sequence == &sequence) entry.sequence = nullptr;
    }
  };
  for (Flight& flight : flights_) {
    forget(flight.decodes);
    forget(flight.prefills);
  }
  importer_.Leave(sequence);
  exporter_.Leave(sequence);
  slots_.Leave(sequence, keeps_tail);
  siblings_.Leave(sequence);
  sequence.running = {};

  const auto found = std::ranges::find(running_, &sequence, &std::unique_ptr<Sequence>::get);
  std::unique_ptr<Sequence> owner = std::move(*found);
  running_.erase(found);
  return owner;
}

EngineStats Scheduler::Stats() const {
  EngineStats stats = totals_;
  stats.num_running = static_cast<int>(running_.size());
  stats.num_waiting = static_cast<int>(waiting_.size());
  for (const auto& sequence : running_)
    stats.pending_prompt_tokens += std::max(sequence->TokensToCompute(), 0);
  stats.used_pages = cache_.num_leased() - slots_.num_tails();
  stats.cached_pages = cache_.num_cached() + slots_.num_tails();
  stats.num_exports = exporter_.num_offers();
  stats.host_pages = cache_.num_spilled();
  return stats;
}

void Scheduler::Audit() const {
  HADAL_CHECK(slots_.num_free() + std::ssize(running_) == limits_.max_sequences,
              "a slot has leaked");
  std::vector<const PageCache::Lease*> leases = slots_.TailLeases();
  for (const auto& sequence : running_) {
    const RunningState& running = sequence->running;
    HADAL_CHECK(running.lease.num_shared() * kPageTokens <= running.num_computed);
    HADAL_CHECK(PagesFor(running.length_bound()) <= std::ssize(running.lease.pages()));
    leases.push_back(&running.lease);
  }
  exporter_.AppendLeases(leases);
  cache_.Audit(leases);
}

}  // namespace hadal
