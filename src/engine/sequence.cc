#include "engine/sequence.h"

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

void Sequence::AddSample(const StepOutput& output, int row) {
  if (length() < max_length_) {  // It is not, with max_tokens 0.
    const int32_t token = output.samples[row];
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
