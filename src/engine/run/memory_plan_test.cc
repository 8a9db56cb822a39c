#include "engine/run/memory_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <string>

#include "base/testing/errors.h"
#include "engine/run/step_buffers.h"
#include "engine/testing/deferred_backend.h"
#include "engine/testing/tiny_model.h"

namespace hadal {
namespace {

MemoryPlan Plan(const EngineOptions& options, size_t free_bytes) {
  DeferredCounts counts;
  const std::unique_ptr<Backend> backend = CreateDeferredBackend(counts, free_bytes);
  Model model(*backend, ModelOptionsFor(options, backend->info()));
  return PlanMemory(options, *backend, model);
}

TEST(MemoryPlan, AdvertisesTheLongestContextThatFits) {
  constexpr size_t kFreeBytes = 400 << 20;
  const TinyModel model("deepseek_v32", R"({"max_position_embeddings": 1000000})");
  EngineOptions options = model.options();
  options.host_expert_share = 0;
  options.chunked_prefill_size = 128;
  options.max_running_requests = 1;
  options.speculative_num_steps = 0;
  const MemoryPlan plan = Plan(options, kFreeBytes);
  EXPECT_LE(plan.TotalBytes(), kFreeBytes * kDefaultMemoryFraction);
  EXPECT_GE(plan.cache.num_pages * kPageTokens, MaxPositions(plan.limits));

  options.context_length = plan.limits.context_length + kPageTokens;
  EXPECT_TRUE(
      FailsWith("--context-length", [&] { Plan(options, kFreeBytes); }, ErrorCode::kOutOfMemory));
}

TEST(MemoryPlan, RefusesWeightsThatCannotFitWithoutAllocatingThem) {
  const TinyModel model("llama", R"({"hidden_size": 256, "intermediate_size": 1048576})");
  EXPECT_TRUE(FailsWith(
      "weights 3.0 GiB", [&] { Plan(model.options(), 1 << 30); }, ErrorCode::kOutOfMemory));
}

TEST(MemoryPlan, MovesOnlyTheExpertsThatDoNotFitToTheHost) {
  constexpr int64_t kGib = int64_t{1} << 30;
  const TinyModel model("deepseek_v2", R"({"hidden_size": 1024, "moe_intermediate_size": 1024,
      "n_routed_experts": 256, "num_hidden_layers": 20})");
  EngineOptions options = model.options();
  options.max_total_tokens = 4096;
  options.only_plans = true;
  options.host_memory_bytes = 1000 * kGib;
  const MemoryPlan roomy = Plan(options, 100 * kGib);
  EXPECT_EQ(roomy.host_weight_bytes, 0);

  const MemoryPlan plan = Plan(options, roomy.weight_bytes / 2);
  EXPECT_EQ(plan.limits.context_length, roomy.limits.context_length);
  // The host also has room for some experts that are on their way.
  EXPECT_NEAR(plan.weight_bytes + plan.expert_bytes + plan.host_weight_bytes, roomy.weight_bytes,
              roomy.weight_bytes / 100.0);
  EXPECT_LE(plan.TotalBytes(), plan.budget_bytes);
  EXPECT_LT(plan.budget_bytes - plan.TotalBytes(), plan.host_weight_bytes / 200);
  EXPECT_FALSE(plan.tiers.UsesDisk());

  options.host_expert_share = 0;
  EXPECT_TRUE(FailsWith(
      "weights", [&] { Plan(options, roomy.weight_bytes / 2); }, ErrorCode::kOutOfMemory));
  options.host_expert_share = 0.5;
  const TierPlan halves = Plan(options, 100 * kGib).tiers;
  EXPECT_EQ(halves.DeviceBytes(), halves.ExpertBytes() / 2);
}

TEST(MemoryPlan, LeavesOnTheDiskWhatTheHostCannotHoldUnlessThatIsForbidden) {
  constexpr int64_t kGib = int64_t{1} << 30;
  const TinyModel model("deepseek_v2", R"({"hidden_size": 1024, "moe_intermediate_size": 1024,
      "n_routed_experts": 256, "num_hidden_layers": 20})");
  EngineOptions options = model.options();
  options.only_plans = true;
  options.host_memory_bytes = 12 * kGib;
  const MemoryPlan plan = Plan(options, 8 * kGib);
  EXPECT_TRUE(plan.tiers.UsesDisk());
  EXPECT_LE(plan.host_weight_bytes + plan.HostBytes(), 12 * kGib);
  EXPECT_GT(plan.host_weight_bytes, 9 * kGib);

  options.disk_expert_share = 0;
  EXPECT_TRUE(FailsWith(
      "--disk-expert-share 0", [&] { Plan(options, 8 * kGib); }, ErrorCode::kOutOfMemory));
  options.disk_expert_share.reset();
  options.host_memory_bytes = kGib;
  EXPECT_TRUE(FailsWith("one layer's", [&] { Plan(options, 8 * kGib); }, ErrorCode::kOutOfMemory));
}

TEST(MemoryPlan, ShrinksStepsBeforeTheContextAndCallsNoShortContextAFit) {
  const TinyModel model("llama", R"({"max_position_embeddings": 131072, "hidden_size": 4096,
      "head_dim": 32})");
  EngineOptions options = model.options();
  int fits = 0;
  int context_of_small_steps = 0;
  size_t free_bytes = size_t{8} << 30;
  for (; fits < 100; free_bytes = free_bytes / 8 * 7, ++fits) {
    try {
      const StepLimits limits = Plan(options, free_bytes).limits;
      EXPECT_GE(limits.context_length, 16384);
      if (limits.max_prefill_tokens == 8192) {
        EXPECT_EQ(limits.context_length, 131072);
      } else {
        context_of_small_steps = std::max(context_of_small_steps, limits.context_length);
      }
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("16384 tokens"));
      break;
    }
  }
  EXPECT_LT(fits, 100);
  EXPECT_EQ(context_of_small_steps, 131072);
}

TEST(MemoryPlan, KeepsATinyModelsCacheModestUnlessAsked) {
  constexpr size_t kFreeBytes = size_t{80} << 30;
  const TinyModel model("deepseek_v2");
  EngineOptions options = model.options();
  EXPECT_LE(Plan(options, kFreeBytes).page_bytes, 1 << 30);
  options.max_total_tokens = 1000;
  const MemoryPlan plan = Plan(options, kFreeBytes);
  EXPECT_EQ(plan.limits.context_length, 1000);
  EXPECT_EQ(plan.cache.num_pages, 9);
}

TEST(MemoryPlan, NamesTheFlagThatCannotBeHonoured) {
  const TinyModel model("deepseek_v2");
  const auto expect = [&](auto EngineOptions::* field, auto value, ErrorCode code,
                          const std::string& flag) {
    EngineOptions options = model.options();
    options.*field = value;
    EXPECT_TRUE(FailsWith(flag, [&] { Plan(options, 1 << 30); }, code));
  };
  constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;
  expect(&EngineOptions::chunked_prefill_size, 0, kInvalid, "--chunked-prefill-size");
  expect(&EngineOptions::context_length, 4097, kInvalid, "--context-length");
  expect(&EngineOptions::mem_fraction_static, 1.5, kInvalid, "--mem-fraction-static");
  expect(&EngineOptions::speculative_num_steps, -1, kInvalid, "--speculative-num-steps");
  expect(&EngineOptions::speculative_num_steps, 1, ErrorCode::kUnsupported, "no drafter");
}

}  // namespace
}  // namespace hadal
