#include "engine/driver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "engine/testing/deferred_backend.h"
#include "engine/testing/equivalence.h"
#include "engine/testing/hash_constraint.h"
#include "engine/testing/tiny_model.h"
#include "engine/testing/workload.h"
#include "engine/validate.h"

namespace hadal {
namespace {

struct DriverRig {
  // The deferred back end runs overlapped steps and graphs, as a GPU does.
  enum Kind { kDeferred, kDirect };

  struct Deferred final : RankDevices {
    explicit Deferred(DeferredCounts& kept) : counts(kept) {}
    std::unique_ptr<Backend> NewBackend(const BackendOptions& /*options*/) const override {
      return CreateDeferredBackend(counts);
    }
    DeferredCounts& counts;
  };

  DriverRig(const EngineOptions& options, Kind kind)
      : driver(options, kind == kDeferred ? std::make_shared<Deferred>(counts)
                                          : std::make_shared<RankDevices>()),
        harness(driver) {}

  int Add(Request request) {
    request.ignore_eos = true;
    return harness.Add(ValidateRequest(std::move(request), driver.info()));
  }

  RequestEvent Run(const Request& request) {
    const int index = Add(request);
    harness.Drain();
    return harness.outcome(index);
  }

  EngineStats stats() { return driver.Stats(); }

  DeferredCounts counts;
  Driver driver;
  Harness harness;
};

struct LoadCase {
  std::string model;
  std::optional<int> depth;
  int chunk = 0;

  friend void PrintTo(const LoadCase& load, std::ostream* out) { *out << load.model; }
};

class RandomLoad : public testing::TestWithParam<LoadCase> {};

// With so few tokens even a random drafter is often right, and is wrong at every offset.
TEST_P(RandomLoad, GivesTheTokensOfRunningEachRequestAloneAndLeaksNoPage) {
  const TinyModel model(GetParam().model, R"({"vocab_size": 4})");
  EngineOptions options = model.options();
  options.context_length = 320;
  options.max_total_tokens = 600;
  options.host_cache_bytes = 4 << 20;
  options.max_running_requests = 4;
  options.chunked_prefill_size = GetParam().chunk;
  options.speculative_num_steps = GetParam().depth;
  DriverRig rig(options, DriverRig::kDeferred);
  // These two outgrow the cache together.
  std::mt19937_64 random;
  for (uint64_t seed = 0; seed < 2; ++seed) {
    rig.Add({.prompt = RandomTokens(random, 240, 4),
             .sampling = {.frequency_penalty = 0.2F, .seed = seed},
             .max_tokens = 70});
  }
  // Shorter prompts would pass them.
  while (rig.stats().num_running < 2) rig.harness.Advance();
  RunRandomWorkload(rig.harness, {.seed = 1,
                                  .num_requests = 14,
                                  .vocab_size = 4,
                                  .context_length = 320,
                                  .max_new_prompt_tokens = 130,
                                  .max_output_tokens = 70,
                                  .max_steps_apart = 20});
  ExpectSameAsAlone(rig.harness, options);

  const EngineStats stats = rig.stats();
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_GT(stats.cached_tokens, 0);
  EXPECT_GT(stats.host_pages, 0);
  EXPECT_EQ(stats.accepted_tokens > 0, rig.driver.info().max_draft_tokens > 0);
  EXPECT_EQ(stats.used_pages, 0);
  EXPECT_GT(rig.counts.graph_launches, 0);
}

INSTANTIATE_TEST_SUITE_P(Driver, RandomLoad,
                         testing::Values(LoadCase{"llama", 0, 100},
                                         LoadCase{"deepseek_v3", std::nullopt, 200},
                                         LoadCase{"deepseek_v32", 1, 12},
                                         LoadCase{"deepseek_v4", 3, 100}, LoadCase{"dspark", 5, 64},
                                         LoadCase{"deepseek_v41", 3, 61}),
                         testing::PrintToStringParamName());

TEST(Driver, AHitRestoresRingsWhoseSnapshotWrapsAround) {
  const TinyModel model("deepseek_v4", R"({"sliding_window": 64})");
  DriverRig rig(model.options(), DriverRig::kDeferred);
  std::mt19937_64 random;
  const Request request{.prompt = RandomTokens(random, 130, 96),
                        .sampling = {.seed = 1},
                        .max_tokens = 8,
                        .logprobs = 2};
  const RequestEvent cold = rig.Run(request);
  rig.Run({.prompt = RandomTokens(random, 100, 96), .max_tokens = 0});  // Overwrites the slot.
  const RequestEvent warm = rig.Run(request);
  EXPECT_EQ(warm.cached_tokens, 128);
  ExpectSameScores(warm.scores, cold.scores);
}

TEST(Driver, TheNextTurnGoesOnFromTheReplyWithTheScoresOfAColdOne) {
  for (const char* name : {"llama", "deepseek_v32", "deepseek_v4", "dspark", "deepseek_v41"}) {
    SCOPED_TRACE(name);
    const TinyModel model(name, R"({"vocab_size": 4})");
    DriverRig rig(model.options(), DriverRig::kDeferred);
    std::mt19937_64 random;
    std::vector<int32_t> history;
    for (const int added : {110, 1, 0, 7}) {
      const Request request{.prompt = Concatenate(history, RandomTokens(random, added, 4)),
                            .sampling = {.seed = 1},
                            .max_tokens = 11,
                            .logprobs = 1};
      const RequestEvent outcome = rig.Run(request);
      EXPECT_EQ(outcome.cached_tokens, std::max<int>(std::ssize(history) - 1, 0));
      history = Concatenate(request.prompt, outcome.tokens);
    }
    ExpectSameAsAlone(rig.harness, model.options());
  }
}

// Scoring a prompt makes every layer run every row.
TEST(Driver, APromptThatSkipsUpperLayersLeavesOnlySnapshotsThatAreWhole) {
  const TinyModel model("deepseek_v41");
  EngineOptions options = model.options();
  options.chunked_prefill_size = 128;
  DriverRig rig(options, DriverRig::kDeferred);
  DriverRig whole(options, DriverRig::kDirect);
  std::mt19937_64 random;
  const std::vector<int32_t> text = RandomTokens(random, 600, 96);
  // It is cancelled after three chunks, and only the second ends where a snapshot is wanted.
  const int cancelled = rig.Add({.prompt = text, .max_tokens = 1});
  for (int step = 0; step < 3; ++step) rig.harness.Advance();
  rig.harness.Cancel(cancelled);
  for (const auto [length, cached] : {std::array{390, 256}, {140, 0}, {600, 384}, {515, 512}}) {
    Request request{.prompt = {text.begin(), text.begin() + length},
                    .sampling = {.seed = 1},
                    .max_tokens = 4,
                    .logprobs = 2};
    const RequestEvent outcome = rig.Run(request);
    EXPECT_EQ(outcome.cached_tokens, cached);
    request.prompt_logprobs = 0;
    ExpectSameScores(outcome.scores, whole.Run(request).scores);
  }
}

// The length of the sequence after each of its steps, which shows which drafts were accepted.
std::vector<int> LengthsByStep(DriverRig& rig, const Request& request) {
  const int index = rig.Add(request);
  std::vector<int> lengths;
  while (!rig.harness.outcome(index).finish_reason) {
    rig.harness.Advance();
    const size_t num_generated = rig.harness.outcome(index).tokens.size();
    if (num_generated > 0) lengths.push_back(request.prompt.size() + num_generated);
  }
  return lengths;
}

// A drafter whose cache is wrong costs only speed, and only a trained one cares about its cache.
TEST(Driver, ChunksAndCacheHitsLeaveTheDrafterWhereDecodingWould) {
  DriverRig rig({.model_path = "examples/toy-v4",
                 .backend = {.device = Device::kReference},
                 .chunked_prefill_size = 50,
                 .speculative_num_steps = 2},
                DriverRig::kDirect);
  Request request{
      .prompt = {0, 300}, .sampling = {.temperature = 0.7F, .seed = 1}, .max_tokens = 200};
  std::vector<int> lengths = LengthsByStep(rig, request);

  lengths.erase(lengths.begin(), std::ranges::upper_bound(lengths, kPageTokens + 1));
  request.prompt = Concatenate(request.prompt, rig.harness.outcome(0).tokens);
  request.prompt.resize(lengths.front() - 1);
  request.max_tokens = lengths.back() - request.prompt.size();
  EXPECT_LT(lengths.size(), *request.max_tokens - 10) << "too few drafts were accepted";
  EXPECT_EQ(LengthsByStep(rig, request), lengths);
  EXPECT_EQ(rig.stats().cached_tokens, kPageTokens);
  rig.driver.FlushCache();
  EXPECT_EQ(LengthsByStep(rig, request), lengths);
}

TEST(Driver, SampledSpeculationKeepsTheModelsDistribution) {
  constexpr int kSamples = 2000;
  const TinyModel model("deepseek_v3", R"({"vocab_size": 4})");
  EngineOptions options = model.options();
  options.speculative_num_steps = 2;
  DriverRig rig(options, DriverRig::kDeferred);
  for (uint64_t seed = 0; seed < kSamples; ++seed) {
    rig.Add({.prompt = {2}, .sampling = {.seed = seed}, .max_tokens = 3});
  }
  rig.harness.Drain();
  std::map<std::vector<int32_t>, int> observed;
  for (int i = 0; i < kSamples; ++i) ++observed[rig.harness.outcome(i).tokens];
  EXPECT_GT(rig.stats().accepted_tokens, kSamples / 20);

  DriverRig plain(PlainOptions(options), DriverRig::kDirect);
  double chi_square = 0;
  for (int cell = 0; cell < 64; ++cell) {
    const std::vector<int32_t> output = {cell % 4, cell / 4 % 4, cell / 16};
    double expected = kSamples;
    const Request scoring{
        .prompt = Concatenate({2}, output), .max_tokens = 0, .prompt_logprobs = 0};
    for (const TokenScore& score : plain.Run(scoring).prompt_scores) {
      expected *= std::exp(score.logprob);
    }
    chi_square += std::pow(observed[output] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 103.4);  // Exceeded once in 1,000 times, with 63 degrees of freedom.
}

TEST(Driver, PaddedGraphsLeaveTheOtherSequencesAlone) {
  const TinyModel model("deepseek_v4");
  EngineOptions options = model.options();
  options.speculative_num_steps = 1;
  DriverRig rig(options, DriverRig::kDeferred);
  std::mt19937_64 random;
  for (int i = 0; i < 11; ++i) {
    rig.Add({.prompt = RandomTokens(random, 1 + i, 96),
             .sampling = {.seed = i},
             .max_tokens = 8 + i,
             .logprobs = i % 3});
  }
  rig.harness.Drain();
  EXPECT_GT(rig.counts.graph_launches, 5);
  ExpectSameAsAlone(rig.harness, options);
}

// On a GPU, a copy would wait behind those of experts.
TEST(Driver, ASteadyDecodeStepIsOneGraphAndOneOpWithNoCopy) {
  const TinyModel model("deepseek_v3");
  EngineOptions options = model.options();
  options.speculative_num_steps = 2;
  DriverRig rig(options, DriverRig::kDeferred);
  rig.Add({.prompt = {5, 6, 7}, .max_tokens = 100});
  for (int step = 0; step < 3; ++step) rig.harness.Advance();
  rig.counts = {};
  for (int step = 0; step < 20; ++step) {
    rig.harness.Advance();
    ASSERT_EQ(rig.driver.steps_in_flight(), 1);
  }
  EXPECT_EQ(rig.counts.graph_launches, 20);
  EXPECT_EQ(rig.counts.copies, 0);
  EXPECT_EQ(rig.counts.ops, 20);
  EXPECT_EQ(rig.counts.synchronizations, 0);
}

TEST(Driver, ConstrainedRequestsGiveTheSameTokensUnderDraftsOverlapAndPreemption) {
  for (const auto& [name, depth] : {std::pair("llama", 0), {"deepseek_v4", 3}, {"dspark", 5}}) {
    SCOPED_TRACE(name);
    const TinyModel model(name, R"({"vocab_size": 4})");
    EngineOptions options = model.options();
    options.context_length = 200;
    options.max_total_tokens = 512;
    options.chunked_prefill_size = 70;
    options.speculative_num_steps = depth;
    DriverRig rig(options, DriverRig::kDeferred);
    std::mt19937_64 random;
    for (int i = 0; i < 7; ++i) {
      rig.Add({.prompt = RandomTokens(random, i < 4 ? 110 : i, 4),
               .sampling = {.temperature = i % 2 * 1.0F, .frequency_penalty = 0.1F, .seed = i},
               .max_tokens = 50,
               .constraint = i % 3 == 2 ? nullptr : std::make_shared<HashConstraint>()});
      rig.harness.Advance();
    }
    rig.harness.Drain();
    for (int i = 0; i < 7; ++i) EXPECT_EQ(rig.harness.outcome(i).tokens.size(), 50);
    ExpectSameAsAlone(rig.harness, options);
    EXPECT_GT(rig.stats().preemptions, 0);
    EXPECT_EQ(rig.stats().accepted_tokens > 0, depth > 0);
    EXPECT_GT(rig.counts.graph_launches, 0);
  }
}

TEST(Driver, AConstraintThatFailsEndsOnlyItsOwnRequest) {
  const TinyModel model("deepseek_v3", R"({"vocab_size": 4})");
  DriverRig rig(model.options(), DriverRig::kDeferred);
  for (const int failing_length : {1, 9, -1}) {
    rig.Add({.prompt = {1, 2},
             .max_tokens = 20,
             .constraint = std::make_shared<HashConstraint>(failing_length)});
  }
  rig.harness.Drain();
  EXPECT_EQ(rig.harness.outcome(0).finish_reason, FinishReason::kError);
  EXPECT_EQ(rig.harness.outcome(1).finish_reason, FinishReason::kError);
  EXPECT_EQ(rig.harness.outcome(2).finish_reason, FinishReason::kLength);
  EXPECT_EQ(rig.stats().used_pages, 0);
}

TEST(Driver, AConstrainedStepIsTwoGraphsAndKeepsTheDeviceBusy) {
  const TinyModel model("deepseek_v3");
  EngineOptions options = model.options();
  options.speculative_num_steps = 2;
  DriverRig rig(options, DriverRig::kDeferred);
  rig.Add({.prompt = {5}, .max_tokens = 100, .constraint = std::make_shared<HashConstraint>()});
  for (int step = 0; step < 3; ++step) rig.harness.Advance();
  rig.counts = {};
  for (int step = 0; step < 20; ++step) {
    rig.harness.Advance();
    ASSERT_EQ(rig.driver.steps_in_flight(), 1);
  }
  EXPECT_EQ(rig.counts.graph_launches, 40);
  EXPECT_EQ(rig.counts.ops, 40);  // These bring back the results and the drafts.
  EXPECT_EQ(rig.counts.synchronizations, 0);
}

TEST(Driver, ScoresACachedPromptInTilesAsDecodingScoredIt) {
  const TinyModel model("deepseek_v2");
  DriverRig rig(model.options(), DriverRig::kDeferred);
  const RequestEvent decoded =
      rig.Run({.prompt = {3}, .sampling = {.seed = 1}, .max_tokens = 300, .logprobs = 2});
  const RequestEvent scored =
      rig.Run({.prompt = Concatenate({3}, decoded.tokens), .max_tokens = 0, .prompt_logprobs = 2});
  EXPECT_TRUE(scored.tokens.empty());
  EXPECT_EQ(scored.finish_reason, FinishReason::kLength);
  ExpectSameScores(scored.prompt_scores, decoded.scores);
}

TEST(Driver, AStopTokenWaitsForMinTokens) {
  const TinyModel model("deepseek_v3");
  DriverRig rig(model.options(), DriverRig::kDeferred);
  for (const int min_tokens : {0, 1, 5}) {
    const RequestEvent outcome = rig.Run({.prompt = {4, 5},
                                          .logit_bias = {{9, 100}},
                                          .min_tokens = min_tokens,
                                          .stop_token_ids = {9}});
    EXPECT_EQ(outcome.tokens.size(), min_tokens + 1);
    EXPECT_EQ(outcome.tokens.back(), 9);
    EXPECT_EQ(outcome.finish_reason, FinishReason::kStop);
  }
}

TEST(Driver, APenaltyCountsOnlyItsOwnRequestsTokens) {
  const TinyModel model("llama", R"({"vocab_size": 8})");
  DriverRig rig(model.options(), DriverRig::kDeferred);
  for (int round = 0; round < 2; ++round) {
    std::vector<int32_t> tokens =
        rig.Run({.prompt = {2}, .sampling = {.presence_penalty = 1000}, .max_tokens = 8}).tokens;
    std::ranges::sort(tokens);
    EXPECT_EQ(tokens, (std::vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7}));
    rig.Run({.prompt = {2}, .logit_bias = {{3, 100}, {4, 100}}, .max_tokens = 8});
  }
}

}  // namespace
}  // namespace hadal
