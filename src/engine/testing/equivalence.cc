#include "engine/testing/equivalence.h"

#include <gtest/gtest.h>

#include <memory>

#include "engine/driver.h"
#include "engine/testing/hash_constraint.h"

namespace hadal {

EngineOptions PlainOptions(const EngineOptions& options) {
  return {.model_path = options.model_path,
          .backend = options.backend,
          .load_format = options.load_format,
          .context_length = options.context_length,
          .speculative_num_steps = 0,
          .radix_cache = false};
}

void ExpectSameScores(const std::vector<TokenScore>& found, const std::vector<TokenScore>& wanted) {
  ASSERT_EQ(found.size(), wanted.size());
  for (size_t i = 0; i < found.size(); ++i) {
    // Float32 sums in another order.
    ASSERT_NEAR(found[i].logprob, wanted[i].logprob, 1e-4) << "score " << i;
    ASSERT_EQ(found[i].top.size(), wanted[i].top.size());
    for (size_t j = 0; j < found[i].top.size(); ++j) {
      ASSERT_NEAR(found[i].top[j].logprob, wanted[i].top[j].logprob, 1e-4);
    }
  }
}

void ExpectSameAsAlone(const Harness& harness, const EngineOptions& options) {
  Driver driver(PlainOptions(options));
  Harness alone(driver);
  for (int i = 0; i < std::ssize(harness.requests()); ++i) {
    SCOPED_TRACE(i);
    const RequestEvent& outcome = harness.outcome(i);
    Request request = harness.requests()[i];
    if (request.constraint != nullptr) request.constraint = std::make_shared<HashConstraint>();
    if (outcome.finish_reason == FinishReason::kCancelled) {
      if (outcome.tokens.empty()) continue;
      request.max_tokens = outcome.tokens.size();
    }
    const RequestEvent expected = alone.Run(request);
    ASSERT_EQ(outcome.tokens, expected.tokens);
    ExpectSameScores(outcome.scores, expected.scores);
    ExpectSameScores(outcome.prompt_scores, expected.prompt_scores);
  }
}

}  // namespace hadal
