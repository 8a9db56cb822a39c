#include "engine/testing/workload.h"

#include <algorithm>

#include "backend/batch.h"
#include "base/error.h"

namespace hadal {
namespace {

template <typename T>
void Append(std::vector<T>& all, const std::vector<T>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

class RequestMaker {
 public:
  explicit RequestMaker(const WorkloadOptions& options)
      : options_(options), random_(options.seed) {}

  int Below(size_t limit) { return static_cast<int>(random_() % limit); }
  bool OneIn(int count) { return Below(count) == 0; }

  Request Make(const Harness& harness) {
    Request request{.prompt = MakePrompt(harness), .sampling = {.seed = random_()}};
    const int room = options_.context_length - static_cast<int>(request.prompt.size());
    request.max_tokens = std::min(room, Below(options_.max_output_tokens + 1));
    if (OneIn(3)) request.sampling.temperature = 0;
    if (OneIn(4)) request.sampling.repetition_penalty = 1.3F;
    if (OneIn(4)) request.sampling.frequency_penalty = 0.5F;
    if (OneIn(4)) request.stop_token_ids = {Below(options_.vocab_size)};
    if (OneIn(2)) request.logprobs = 0;
    if (OneIn(8)) request.prompt_logprobs = 0;
    return request;
  }

 private:
  std::vector<int32_t> MakePrompt(const Harness& harness) {
    std::vector<int32_t> prompt;
    if (!harness.requests().empty() && !OneIn(5)) {
      const int index = Below(harness.requests().size());
      prompt = harness.requests()[index].prompt;
      if (OneIn(6)) return prompt;
      Append(prompt, harness.outcome(index).tokens);
      if (OneIn(3)) Cut(prompt, Below(prompt.size()));
    }
    Append(prompt,
           RandomTokens(random_, 1 + Below(options_.max_new_prompt_tokens), options_.vocab_size));
    if (std::ssize(prompt) >= options_.context_length) {
      prompt.resize(options_.context_length - 1 - Below(options_.max_output_tokens));
    } else if (OneIn(3)) {
      Cut(prompt, static_cast<int>(prompt.size()));
    }
    return prompt;
  }

  // To `length`, or to about the page edge before it.
  void Cut(std::vector<int32_t>& tokens, int length) {
    const int near_edge = length / kPageTokens * kPageTokens + 1 - Below(4);
    tokens.resize(near_edge > 1 && !OneIn(3) ? std::min(near_edge, length) : length);
  }

  const WorkloadOptions& options_;
  std::mt19937_64 random_;
};

}  // namespace

std::vector<int32_t> RandomTokens(std::mt19937_64& random, int count, int vocab_size) {
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % vocab_size);
  return tokens;
}

std::vector<int32_t> Concatenate(std::vector<int32_t> first, const std::vector<int32_t>& second) {
  Append(first, second);
  return first;
}

int Harness::Add(const Request& request) {
  add_(RequestId{requests_.size()}, request);
  requests_.push_back(request);
  outcomes_.emplace_back();
  return static_cast<int>(requests_.size()) - 1;
}

void Harness::Cancel(int index) {
  cancel_(static_cast<RequestId>(index));
  Gather();
}

void Harness::Advance() {
  advance_();
  Gather();
}

void Harness::Drain() {
  for (int steps = 0; !idle_(); ++steps) {
    HADAL_CHECK(steps < 1'000'000, "the scheduler is stuck");
    Advance();
  }
}

RequestEvent Harness::Run(const Request& request) {
  const int index = Add(request);
  Drain();
  return outcome(index);
}

void Harness::Gather() {
  for (const auto& [id, event] : take_events_()) {
    RequestEvent& outcome = outcomes_.at(static_cast<size_t>(id));
    HADAL_CHECK(!outcome.finish_reason, "an event came after the last");
    HADAL_CHECK(outcome.tokens.empty() || event.prompt_scores.empty());
    Append(outcome.tokens, event.tokens);
    Append(outcome.scores, event.scores);
    Append(outcome.prompt_scores, event.prompt_scores);
    outcome.cached_tokens = event.cached_tokens;
    outcome.finish_reason = event.finish_reason;
    outcome.error = event.error;
  }
}

void RunRandomWorkload(Harness& harness, const WorkloadOptions& options) {
  RequestMaker maker(options);
  for (int i = 0; i < options.num_requests; ++i) {
    harness.Add(maker.Make(harness));
    for (int steps = maker.Below(options.max_steps_apart + 1); steps > 0; --steps) {
      harness.Advance();
    }
    if (maker.OneIn(6)) harness.Cancel(std::max(0, i - maker.Below(4)));
  }
  harness.Drain();
}

}  // namespace hadal
