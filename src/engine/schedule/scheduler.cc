#include "engine/schedule/scheduler.h"

#include <algorithm>
#include <utility>

#include "backend/batch.h"
#include "model/plan.h"

namespace hadal {
namespace {

// A decode step's end is seen while the next is in flight, and each may verify a full set of drafts
// and make more. The rings must still hold the positions before a page edge that the first crossed.
static_assert(3 * kMaxDecodeRows <= kRingSlack && 3 * kMaxDecodeRows <= kOvershootTokens);

int PagesFor(int num_tokens) { return CeilDiv(num_tokens, kPageTokens); }

bool WillDecode(const Sequence& sequence) {
  return !sequence.running.prefilling() && sequence.NeedsStep();
}

void AskForSample(const Sequence& sequence, Step& step) {
  step.logprobs = std::max(step.logprobs, sequence.request().logprobs);
  if (sequence.request().constraint != nullptr) step.constrained = true;
}

}  // namespace

Scheduler::Scheduler(const StepLimits& limits, PageCache& cache, const DraftPolicy& draft_policy)
    : limits_(limits),
      cache_(cache),
      draft_policy_(draft_policy),
      slots_(kIdleSlot + 1, limits.max_sequences) {
  HADAL_CHECK(cache.options().num_pages >= PagesFor(limits.context_length + kOvershootTokens));
}

void Scheduler::Add(RequestId id, Request request, Clock::time_point arrival) {
  waiting_.push_back(std::make_unique<Sequence>(id, std::move(request), arrival));
}

void Scheduler::Cancel(RequestId id) {
  std::unique_ptr<Sequence> sequence;
  if (const auto found = std::ranges::find(running_, id, &Sequence::id); found != running_.end()) {
    sequence = Vacate(**found);
  } else if (const auto queued = std::ranges::find(waiting_, id, &Sequence::id);
             queued != waiting_.end()) {
    sequence = std::move(*queued);
    waiting_.erase(queued);
  } else {
    return;
  }
  sequence->Finish(FinishReason::kCancelled);
  events_.push_back({id, sequence->TakeEvent()});
}

std::optional<int> Scheduler::ChooseDepth() {
  const int load = std::min<int>(running_.size() + waiting_.size(), limits_.max_sequences);
  if (load == 0) return std::nullopt;
  const int max_depth = std::min(limits_.max_drafts, limits_.max_decode_rows / load - 1);
  return draft_policy_.ChooseDepth(std::max<int>(running_.size(), 1), max_depth);
}

Step Scheduler::Schedule(int depth) {
  Step step{.depth = depth};
  Flight flight{.depth = step.depth};

  const int64_t preemptions = totals_.preemptions;
  MakeRoomToDecode(step.depth);
  const bool may_admit = totals_.preemptions == preemptions;

  int budget = limits_.max_prefill_tokens;
  for (const auto& sequence : running_) {
    if (WillDecode(*sequence)) {
      AddDecode(*sequence, step, flight);
    } else if (sequence->running.prefilling() && budget > 0) {
      budget -= AddChunk(*sequence, budget, step, flight);
    }
  }
  while (may_admit && budget > 0 && Admit(step)) {
    budget -= AddChunk(*running_.back(), budget, step, flight);
  }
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

// The youngest sequences give way, so the oldest always gets on.
void Scheduler::MakeRoomToDecode(int depth) {
  for (size_t i = 0; i < running_.size();) {
    RunningState& running = running_[i]->running;
    const int written = running.length_bound() + (depth + 1) + depth;
    if (!WillDecode(*running_[i]) || cache_.Grow(running.lease, PagesFor(written))) {
      ++i;
    } else {
      waiting_.push_front(Vacate(*running_.back()));
      ++totals_.preemptions;
    }
  }
}

// A sequence gets the pages for its whole prompt at once, so that no prefill stalls half done.
bool Scheduler::Admit(Step& step) {
  if (waiting_.empty() || slots_.num_free() == 0) return false;
  Sequence& sequence = *waiting_.front();
  RunningState& running = sequence.running;
  const auto [first_unscored, end_unscored] = sequence.UnscoredPositions();

  const int slot = slots_.Take();
  const auto hit = cache_.Acquire(
      running.lease,
      {.tokens = sequence.tokens(),
       .max_reused_tokens = first_unscored < end_unscored ? first_unscored : sequence.length() - 1,
       .num_pages = PagesFor(sequence.length() + limits_.max_drafts),
       .spare_pages = static_cast<int>(running_.size()),
       .slot = slot});
  if (!hit) {
    slots_.Return(slot);
    return false;
  }

  running.slot = slot;
  running.prefill_end = sequence.length();
  running.num_computed = hit->reused_tokens;
  running.kept_snapshot = hit->reused_tokens;
  running.branch_point = hit->matched_tokens;
  if (sequence.Begin(hit->reused_tokens)) {
    totals_.prompt_tokens += sequence.length();
    totals_.cached_tokens += hit->reused_tokens;
  }
  step.starts.push_back({slot, &sequence.request(), sequence.tokens()});
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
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
  const int end = ChunkEnd(sequence, budget);
  const auto [first_unscored, end_unscored] = sequence.UnscoredPositions();
  const int first_scored = std::clamp(first_unscored, begin, end);
  const PrefillChunk chunk{
      .slot = running.slot,
      .first_position = begin,
      .num_tokens = end - begin,
      .tokens = sequence.tokens(),
      .first_scored = first_scored - begin,
      .num_scored = std::clamp(end_unscored, first_scored, end) - first_scored};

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
  flight.prefills.push_back({&sequence, chunk.num_scored, chunk.is_last()});
  return chunk.num_tokens;
}

// Rings hold only their latest positions, so a chunk must end where a snapshot is wanted.
int Scheduler::ChunkEnd(const Sequence& sequence, int budget) const {
  const RunningState& running = sequence.running;
  const int begin = running.num_computed;
  int end = begin + std::min(budget, running.prefill_end - begin);
  if (cache_.options().num_snapshots == 0) return end;

  for (const int wanted : SnapshotPositions(running)) {
    if (wanted > begin) end = std::min(end, wanted);
  }
  return end;
}

// The snapshots that stay: where two prompts part, at the end of the prompt, and at intervals.
std::array<int, 3> Scheduler::SnapshotPositions(const RunningState& running) const {
  // The same prompt resumes before its last token, whose logits it needs.
  const int prompt_end = (running.prefill_end - 1) / kPageTokens * kPageTokens;
  return {running.branch_point, prompt_end,
          running.kept_snapshot + cache_.options().snapshot_interval};
}

void Scheduler::MaskSamples(SampleMasks& masks) {
  HADAL_CHECK(flights_.size() == 1);
  const Flight& flight = flights_.front();
  int row = 0;
  for (const Flight::Decode& decode : flight.decodes) {
    if (decode.sequence != nullptr) decode.sequence->MaskSamples(row, flight.depth, masks);
    row += flight.depth + 1;
  }
  for (const Flight::Prefill& prefill : flight.prefills) {
    if (prefill.is_last) prefill.sequence->MaskSamples(row++, 0, masks);
  }
}

// What a chunk writes is final once it is launched. Publishing it now lets the very next step
// reuse it, and keeps it if the request is cancelled.
void Scheduler::Launched() {
  for (const Flight::Prefill& prefill : flights_.back().prefills) Publish(*prefill.sequence);
}

void Scheduler::Complete(const StepOutput& output) {
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  ++totals_.steps;

  const int num_decodes = static_cast<int>(flight.decodes.size());
  for (int i = 0; i < num_decodes; ++i) {
    if (flight.decodes[i].sequence != nullptr) {
      CompleteDecode(flight.decodes[i], output, i, flight.depth);
    }
  }
  int sample_row = num_decodes * (flight.depth + 1);
  int score_row = 0;
  for (const auto& [sequence, num_scored, is_last] : flight.prefills) {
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
    draft_policy_.Observe(decode.num_drafts, num_accepted);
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
  Publish(sequence);
  events_.push_back({sequence.id(), sequence.TakeEvent()});
  totals_.generated_tokens += std::ssize(events_.back().event.tokens);
  if (sequence.finished()) Vacate(sequence);
}

void Scheduler::Publish(Sequence& sequence) {
  RunningState& running = sequence.running;
  const int num_shared = running.lease.num_shared();
  cache_.Publish(running.lease, sequence.tokens(), running.num_computed);
  if (cache_.options().num_snapshots > 0 && running.lease.num_shared() > num_shared) {
    TakeSnapshot(sequence);
  }
}

// Called when a sequence has passed a page edge. Beside those that stay, one snapshot follows the
// sequence, so that a retry or the next turn of a conversation can resume near its end.
void Scheduler::TakeSnapshot(Sequence& sequence) {
  RunningState& running = sequence.running;
  const int edge = running.lease.num_shared() * kPageTokens;
  const bool still_in_rings = running.length_bound() + kMaxDecodeRows <= edge + kRingSlack;
  if (!still_in_rings) return;

  if (const int previous = std::exchange(running.moving_snapshot, 0); previous > 0) {
    cache_.DropSnapshot(running.lease, previous / kPageTokens);
  }
  const bool is_new = cache_.SaveSnapshot(running.lease, running.slot);
  if (std::ranges::count(SnapshotPositions(running), edge) > 0) {
    running.kept_snapshot = edge;
  } else if (is_new) {
    running.moving_snapshot = edge;
  }
}

// Takes a running sequence out of its slot. What it has in flight is dropped; samples depend only
// on the seed and the position, so a preempted sequence draws the same ones again.
std::unique_ptr<Sequence> Scheduler::Vacate(Sequence& sequence) {
  const auto forget = [&](auto& entries) {
    for (auto& entry : entries) {
      if (entry.sequence == &sequence) entry.sequence = nullptr;
    }
  };
  for (Flight& flight : flights_) {
    forget(flight.decodes);
    forget(flight.prefills);
  }
  cache_.Release(sequence.running.lease);
  slots_.Return(sequence.running.slot);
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
  stats.used_pages = cache_.num_leased();
  stats.cached_pages = cache_.num_cached();
  stats.host_pages = cache_.num_spilled();
  return stats;
}

void Scheduler::Audit() const {
  HADAL_CHECK(slots_.num_used() == std::ssize(running_), "a slot has leaked");
  std::vector<const PageCache::Lease*> leases;
  for (const auto& sequence : running_) {
    const RunningState& running = sequence->running;
    HADAL_CHECK(running.lease.num_shared() * kPageTokens <= running.num_computed);
    HADAL_CHECK(PagesFor(running.length_bound()) <= std::ssize(running.lease.pages()));
    leases.push_back(&running.lease);
  }
  cache_.Audit(leases);
}

}  // namespace hadal
