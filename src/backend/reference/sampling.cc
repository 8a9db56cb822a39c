#include "backend/reference/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace hadal::reference {
namespace {

// -ln(-ln(u)) stays below this for every u that SamplingUniform gives.
constexpr float kMaxGumbelNoise = 17;

int32_t BestToken(ConstVector logits) {
  int32_t best = 0;
  float best_logit = kMinusInfinity;
  for (size_t token = 0; token < logits.size(); ++token) {
    if (logits[token] > best_logit) {
      best = token;
      best_logit = logits[token];
    }
  }
  return best;
}

void ApplyBiases(const SampleArgs& args, int64_t row, Vector logits) {
  const int64_t slot = args.slots[row];
  for (int i = 0; i < args.settings[slot].num_biases; ++i) {
    const LogitBias& bias = args.biases[slot * kMaxLogitBiases + i];
    if (args.positions[row] < bias.until_position) logits[bias.token] += bias.bias;
  }
}

void ApplyPenalties(const SampleArgs& args, int64_t row, Vector logits) {
  const SlotSampling& settings = args.settings[args.slots[row]];
  const float repetition = settings.repetition_penalty;
  if (repetition == 1 && settings.presence_penalty == 0 && settings.frequency_penalty == 0) return;
  const int32_t* counts = args.token_counts.Row<int32_t>(args.slots[row]);
  const int num_drafts = row % args.rows_per_sequence;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    int32_t count = counts[token];
    for (int back = 0; back < num_drafts; ++back) {
      if (args.tokens[row - back] == token) count += kSeenInOutput;
    }
    if (count == 0) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / repetition : logit * repetition;
    const int times_generated = count / kSeenInOutput;
    if (times_generated > 0) {
      logit -= settings.presence_penalty + settings.frequency_penalty * times_generated;
    }
  }
}

// Returns the first token that is allowed, or 0.
int32_t ApplyMask(const uint32_t* mask, Vector logits) {
  int32_t first_allowed = 0;
  for (int32_t token = std::ssize(logits) - 1; token >= 0; --token) {
    if (MaskAllows(mask, token)) {
      first_allowed = token;
    } else {
      logits[token] = kMinusInfinity;
    }
  }
  return first_allowed;
}

// The cuts work on log-weights, which are 0 for the best token, and return the lowest that is kept.

float TopKCut(ConstVector log_weights, int top_k, Vector work) {
  if (top_k <= 0 || top_k >= std::ssize(log_weights)) return kMinusInfinity;
  std::partial_sort_copy(log_weights.begin(), log_weights.end(), work.begin(), work.begin() + top_k,
                         std::greater());
  return work[top_k - 1];
}

float TopPCut(ConstVector log_weights, float earlier_cut, float top_p, Vector work) {
  if (top_p >= 1) return earlier_cut;
  double total = 0;
  for (const float x : log_weights) total += x >= earlier_cut ? std::exp(x) : 0;
  // Tokens below this bound weigh less than 1 - top_p all together, so they need no sorting.
  const float bound =
      std::clamp<float>(std::log((1 - top_p) * total / log_weights.size()), earlier_cut, 0);
  const auto end = std::copy_if(log_weights.begin(), log_weights.end(), work.begin(),
                                [&](float x) { return x >= bound; });
  std::sort(work.begin(), end, std::greater());
  double mass = 0;
  for (const float x : std::span(work.begin(), end)) {
    mass += std::exp(x);
    if (mass >= top_p * total) return x;
  }
  return bound;
}

int32_t Draw(const SlotSampling& settings, int32_t position, Vector logits, Vector work) {
  int32_t winner = BestToken(logits);
  const float largest = logits[winner];
  if (settings.temperature == 0 || !std::isfinite(largest)) return winner;

  const Vector log_weights = logits;
  for (float& x : log_weights) x = NanToLowest((x - largest) / settings.temperature);
  float cut = TopKCut(log_weights, settings.top_k, work);
  cut = TopPCut(log_weights, cut, settings.top_p, work);
  if (settings.min_p > 0) cut = std::max(cut, std::log(settings.min_p));

  float best_key = kMinusInfinity;
  for (int32_t token = 0; token < std::ssize(log_weights); ++token) {
    const float log_weight = log_weights[token];
    if (log_weight < cut || log_weight + kMaxGumbelNoise < best_key) continue;
    const float key =
        log_weight - std::log(-std::log(SamplingUniform(settings.seed, position, token)));
    if (key > best_key) {
      winner = token;
      best_key = key;
    }
  }
  return winner;
}

}  // namespace

void SampleRow(const SampleArgs& args, int64_t row, Vector work) {
  const Vector logits = Block(work, 0, args.logits.cols);
  std::ranges::copy(RowOf(args.logits, row), logits.begin());
  ApplyBiases(args, row, logits);
  ApplyPenalties(args, row, logits);
  const uint32_t* mask = args.MaskOf(row);
  const int32_t first_allowed = mask == nullptr ? 0 : ApplyMask(mask, logits);
  const int32_t drawn = Draw(args.settings[args.slots[row]], args.positions[row], logits,
                             Block(work, 1, args.logits.cols));
  args.sampled[row] = mask == nullptr || MaskAllows(mask, drawn) ? drawn : first_allowed;
}

void LogprobsRow(const LogprobsArgs& args, int64_t row) {
  const ConstVector logits = RowOf(args.logits, row);
  const float largest = logits[BestToken(logits)];
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  const auto logprob = [&](int32_t token) -> float {
    return logits[token] - largest - std::log(total);
  };
  args.target_logprobs[row] = logprob(args.targets[row]);
  if (args.top_tokens.absent()) return;
  const std::span<int32_t> top(args.top_tokens.Row<int32_t>(row),
                               std::min(args.top_tokens.cols, args.logits.cols));
  FindBest(logits, top);
  std::ranges::transform(top, args.top_logprobs.Row<float>(row), logprob);
}

void ArgMax(const ArgMaxArgs& args) {
  for (int64_t row = 0; row < args.logits.rows; ++row) {
    args.out[row] = BestToken(RowOf(args.logits, row));
  }
}

void BuildRows(const BuildRowsArgs& args) {
  for (int row = 0; row < args.num_sequences * args.rows_per_sequence; ++row) {
    const int slot = args.sequence_slots[row / args.rows_per_sequence];
    const int offset = row % args.rows_per_sequence;
    const int ahead = args.first + offset;
    args.tokens[row] = args.progress.pending.Row<int32_t>(slot)[ahead];
    args.slots[row] = slot;
    args.positions[row] = std::max(args.progress.lengths[slot] + ahead + args.position_shift, 0);
    args.offsets[row] = offset;
    if (args.idle_rows != nullptr) args.idle_rows[row] = args.IsIdle(slot, offset) ? 1 : 0;
    if (args.tape_rows == nullptr) continue;
    args.tape_rows[row] = (args.tape_starts[slot] + args.positions[row]) % args.tape_length;
  }
}

void Accept(const AcceptArgs& args) {
  for (int sequence = 0; sequence < args.num_sequences; ++sequence) {
    const int slot = args.sequence_slots[sequence];
    const int num_kept = args.Keep(sequence);
    if (slot == kIdleSlot) continue;
    const int32_t* samples = args.sampled + sequence * args.rows_per_sequence;
    for (int i = 0; i < num_kept; ++i) {
      args.token_counts.Row<int32_t>(slot)[samples[i]] += kSeenInOutput;
    }
    args.progress.lengths[slot] += num_kept;
    args.progress.pending.Row<int32_t>(slot)[0] = samples[num_kept - 1];
  }
}

}  // namespace hadal::reference
