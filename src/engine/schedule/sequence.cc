#include "engine/schedule/sequence.h"

#include <algorithm>
#include <utility>

namespace hadal {
namespace {

TokenScore ReadScore(const ScoreTable& table, int row, int num_top) {
  TokenScore score{.logprob = table.logprobs[row]};
  score.top.reserve(num_top);
  for (int i = row * table.num_top; i < row * table.num_top + num_top; ++i) {
    score.top.push_back({table.top_tokens[i], table.top_logprobs[i]});
  }
  return score;
}

}  // namespace

Sequence::Sequence(RequestId id, Request request, Clock::time_point arrival)
    : id_(id),
      request_(std::move(request)),
      arrival_(arrival),
      tokens_(request_.prompt),
      max_length_(length() + *request_.max_tokens) {}

std::pair<int, int> Sequence::UnscoredPositions() const {
  if (!request_.prompt_logprobs) return {0, 0};
  return {num_scored_, static_cast<int>(request_.prompt.size()) - 1};
}

bool Sequence::Begin(int cached_tokens) {
  if (std::exchange(begun_, true)) return false;
  event_.cached_tokens = cached_tokens;
  event_.queue_seconds = std::chrono::duration<double>(Clock::now() - arrival_).count();
  return true;
}

void Sequence::AddPromptScores(const ScoreTable& table, int first_row, int count) {
  for (int row = first_row; row < first_row + count; ++row) {
    event_.prompt_scores.push_back(ReadScore(table, row, *request_.prompt_logprobs));
  }
  num_scored_ += count;
}

bool Sequence::MasksAreReady(int depth) {
  TokenConstraint* constraint = request_.constraint.get();
  if (constraint == nullptr || !constraint->IsSlow()) return true;
  try {
    return running.samples_in_flight == 0 &&
           constraint->Prepare(std::span(running.drafts).first(depth));
  } catch (const Error& error) {
    Abort(error);
    return false;
  }
}

// The sample after a draft counts only if the sample before was that draft, which it cannot be if
// the constraint refuses the draft. So the rows from there on need no mask.
bool Sequence::MaskSamples(int first_row, int depth, SampleMasks& masks) {
  TokenConstraint* constraint = request_.constraint.get();
  if (constraint == nullptr || finished()) return true;
  int num_taken = 0;
  try {
    for (;; ++num_taken) {
      const int words = masks.words_per_mask;
      if (constraint->FillMask(masks.words.subspan(masks.num_masks * words, words))) {
        masks.indices[first_row + num_taken] = masks.num_masks++;
      }
      if (num_taken == depth || !constraint->Accept(running.drafts[num_taken])) break;
    }
    constraint->Rollback(num_taken);
  } catch (const MaskIsLate&) {
    constraint->Rollback(num_taken);
    return false;
  } catch (const Error& error) {
    Abort(error);
  }
  return true;
}

void Sequence::KeepDrafts(const StepOutput& output) {
  if (request_.constraint == nullptr || output.pending == nullptr) return;
  const int32_t* pending = output.pending + running.slot * kMaxDecodeRows;
  std::copy(pending + 1, pending + kMaxDecodeRows, running.drafts.begin());
}

bool Sequence::Follow(int32_t token) {
  try {
    if (request_.constraint == nullptr || request_.constraint->Accept(token)) return true;
    Abort(Error(ErrorCode::kInternal, fmt::format("the constraint refused token {}", token)));
  } catch (const Error& error) {
    Abort(error);
  }
  return false;
}

void Sequence::Abort(const Error& error) {
  event_.error = error;
  Finish(FinishReason::kError);
}

void Sequence::AddSample(const StepOutput& output, int row) {
  const int32_t token = output.samples[row];
  // With max_tokens 0 there is no room even for the first.
  if (!finished() && length() < max_length_ && Follow(token)) {
    tokens_.push_back(token);
    event_.tokens.push_back(token);
    if (request_.logprobs) {
      event_.scores.push_back(ReadScore(output.sample_scores, row, *request_.logprobs));
    }
    if (std::ranges::binary_search(request_.stop_token_ids, token)) Finish(FinishReason::kStop);
  }
  if (!finished() && length() == max_length_) Finish(FinishReason::kLength);
}

RequestEvent Sequence::TakeEvent() {
  RequestEvent next{.cached_tokens = event_.cached_tokens,
                    .queue_seconds = event_.queue_seconds,
                    .finish_reason = event_.finish_reason};
  return std::exchange(event_, std::move(next));
}

}  // namespace hadal
