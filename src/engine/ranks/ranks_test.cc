#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backend/create.h"
#include "base/testing/errors.h"
#include "engine/driver.h"
#include "engine/ranks/links.h"
#include "engine/run/memory_plan.h"
#include "engine/testing/deferred_devices.h"
#include "engine/testing/equivalence.h"
#include "engine/testing/hash_constraint.h"
#include "engine/testing/random_checkpoint.h"
#include "engine/testing/tiny_model.h"
#include "engine/testing/workload.h"
#include "engine/validate.h"

namespace hadal {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct RanksRig {
  explicit RanksRig(const EngineOptions& options,
                    std::shared_ptr<DeferredDevices> made = std::make_shared<DeferredDevices>())
      : devices(std::move(made)),
        driver(std::make_unique<Driver>(options, devices)),
        harness(*driver) {}

  int Add(Request request) {
    request.ignore_eos = true;
    return harness.Add(ValidateRequest(std::move(request), driver->info()));
  }

  std::shared_ptr<DeferredDevices> devices;
  std::unique_ptr<Driver> driver;
  Harness harness;
};

EngineOptions WithCheckpoint(const TinyModel& model, const ParallelOptions& parallel) {
  EngineOptions options = model.options();
  WriteRandomCheckpoint(options.model_path);
  options.load_format = LoadFormat::kSafetensors;
  options.parallel = parallel;
  options.context_length = 320;
  return options;
}

ModelPlan PlanOfRank(const EngineOptions& options, int rank) {
  const std::unique_ptr<Backend> backend = CreateBackend(options.backend);
  ModelOptions model_options = ModelOptionsFor(options, backend->info());
  model_options.sharding.rank = rank;
  return Model(*backend, model_options).plan();
}

// Wide enough that four ranks cut every matrix, also in blocks of 128.
std::string Wide(const std::string& more) {
  return R"({"vocab_size": 128, "hidden_size": 128, "num_attention_heads": 8, "o_groups": 4,
             "o_lora_rank": 128, "intermediate_size": 576, "moe_intermediate_size": 512)" +
         more + "}";
}

const std::string kFp8 =
    R"(, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})";

struct CutCase {
  std::string name;
  std::string model;
  std::string patch;
  ParallelOptions parallel;

  friend void PrintTo(const CutCase& test, std::ostream* out) { *out << test.name; }
};

class Cuts : public testing::TestWithParam<CutCase> {};

TEST_P(Cuts, GiveTheScoresOfOneRankAndReplicateNothingThatCanBeCut) {
  const TinyModel model(GetParam().model, GetParam().patch);
  EngineOptions options = WithCheckpoint(model, GetParam().parallel);
  options.chunked_prefill_size = 8 * options.parallel.dp_size;
  EXPECT_THAT(PlanOfRank(options, 1).sharding_notes, testing::IsEmpty());

  RanksRig rig(options);
  std::mt19937_64 random;
  for (const int length : {3, 19, 6}) {
    rig.Add({.prompt = RandomTokens(random, length, 128),
             .sampling = {.seed = length},
             .max_tokens = 5,
             .logprobs = 2,
             .prompt_logprobs = 1});
  }
  rig.harness.Drain();
  ExpectSameAsAlone(rig.harness, options);
}

INSTANTIATE_TEST_SUITE_P(
    Ranks, Cuts,
    testing::Values(
        CutCase{"Bf16", "deepseek_v2", Wide(R"(, "moe_intermediate_size": 128)"), {.tp_size = 4}},
        CutCase{"Fp8Blocks", "deepseek_v32", Wide(kFp8), {.tp_size = 4}},
        CutCase{
            "Fp8BlocksWithExpertsInPairs", "deepseek_v3", Wide(kFp8), {.tp_size = 4, .ep_size = 2}},
        CutCase{"Mxfp4", "deepseek_v4", Wide(kFp8 + R"(, "expert_dtype": "fp4")"), {.tp_size = 4}},
        CutCase{"Mxfp4InTwoGroups",
                "dspark",
                Wide(kFp8 + R"(, "expert_dtype": "fp4", "moe_intermediate_size": 256)"),
                {.tp_size = 4, .dp_size = 2}},
        CutCase{"SmallFp8BlocksInTwoGroups",
                "deepseek_v41",
                Wide(R"(, "moe_intermediate_size": 128, "o_lora_rank": 32, "quantization_config":
                  {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"})"),
                {.tp_size = 4, .dp_size = 2}},
        CutCase{"KeyHeadsWithBiases",
                "qwen2",
                Wide(R"(, "head_dim": 32, "num_key_value_heads": 2)"),
                {.tp_size = 4}},
        CutCase{"OutputBias",
                "llama",
                Wide(R"(, "head_dim": 32, "num_key_value_heads": 4, "attention_bias": true)"),
                {.tp_size = 2}}),
    testing::PrintToStringParamName());

TEST(Ranks, EachHoldsLittleMoreThanItsPartOfTheWeights) {
  const TinyModel model("deepseek_v3", Wide(kFp8));
  EngineOptions options = model.options();
  const int64_t whole = PlanOfRank(options, 0).weight_bytes;
  for (const int ep_size : {1, 4}) {
    options.parallel = {.tp_size = 4, .ep_size = ep_size};
    for (int rank = 0; rank < 4; ++rank) {
      // Embeddings, routers and the projections to latents are replicated.
      EXPECT_LT(PlanOfRank(options, rank).weight_bytes, whole * 0.3) << rank;
    }
  }
}

TEST(Ranks, SayWhereBlocksForbidACutAndStillGiveTheScoresOfOneRank) {
  const std::string narrow = R"({"vocab_size": 100, "num_attention_heads": 4,
      "n_shared_experts": 1, "moe_intermediate_size": 256)";
  const TinyModel model("deepseek_v3", narrow + kFp8 + "}");
  const EngineOptions options = WithCheckpoint(model, {.tp_size = 4});
  EXPECT_THAT(PlanOfRank(options, 0).sharding_notes,
              ElementsAre(HasSubstr("the ranks replicate the head"),
                          HasSubstr("2 ranks replicate each of 2 parts"),
                          HasSubstr("held by 1 of the 4 ranks"), HasSubstr("dealt out 2 ways")));
  RanksRig rig(options);
  rig.Add({.prompt = {5, 6, 7, 8}, .sampling = {.seed = 1}, .max_tokens = 6, .logprobs = 1});
  rig.harness.Drain();
  ExpectSameAsAlone(rig.harness, options);
}

struct RanksLoadCase {
  std::string model;
  ParallelOptions parallel;
  std::optional<int> depth;
  int chunk = 0;

  friend void PrintTo(const RanksLoadCase& load, std::ostream* out) { *out << load.model; }
};

class RandomLoadOnRanks : public testing::TestWithParam<RanksLoadCase> {};

// With so few tokens even a random drafter is often right.
TEST_P(RandomLoadOnRanks, GivesTheTokensOfRunningEachRequestAloneOnOneRank) {
  const TinyModel model(GetParam().model, R"({"vocab_size": 4})");
  EngineOptions options = WithCheckpoint(model, GetParam().parallel);
  const int groups = options.parallel.dp_size;
  options.max_total_tokens = 600;
  options.host_cache_bytes = 8 << 20;
  options.max_running_requests = 3 * groups;
  options.chunked_prefill_size = GetParam().chunk * groups;
  options.speculative_num_steps = GetParam().depth;
  RanksRig rig(options);
  std::mt19937_64 random;
  rig.Add({.prompt = RandomTokens(random, 250, 4),
           .sampling = {.frequency_penalty = 0.2F, .seed = 1},
           .logit_bias = {{2, 0.5F}},
           .max_tokens = 40,
           .min_tokens = 30,
           .stop_token_ids = {3}});
  rig.Add({.prompt = RandomTokens(random, 245, 4),
           .sampling = {.seed = 2},
           .max_tokens = 40,
           .constraint = std::make_shared<HashConstraint>()});
  // Shorter prompts would pass them.
  while (rig.driver->Stats().num_running < 2) rig.harness.Advance();
  RunRandomWorkload(rig.harness, {.seed = 1,
                                  .num_requests = 10,
                                  .vocab_size = 4,
                                  .context_length = 320,
                                  .max_new_prompt_tokens = 100,
                                  .max_output_tokens = 40,
                                  .max_steps_apart = 12});
  ExpectSameAsAlone(rig.harness, options);

  const EngineStats stats = rig.driver->Stats();
  EXPECT_GT(stats.cached_tokens, 0);
  EXPECT_GT(stats.accepted_tokens, 0);
  EXPECT_EQ(stats.used_pages, 0);
  if (groups == 1) {
    EXPECT_GT(stats.preemptions, 0);
    EXPECT_GT(stats.host_pages, 0);
  }
  // NCCL needs a collective to be in a graph on all ranks or on none.
  const int graph_launches = rig.devices->counts().front().graph_launches;
  EXPECT_GT(graph_launches, 0);
  for (const DeferredCounts& counts : rig.devices->counts()) {
    EXPECT_EQ(counts.graph_launches, graph_launches);
  }
}

INSTANTIATE_TEST_SUITE_P(
    Ranks, RandomLoadOnRanks,
    testing::Values(RanksLoadCase{"deepseek_v4", {.tp_size = 2}, 2, 100},
                    RanksLoadCase{"deepseek_v3", {.tp_size = 4, .dp_size = 2}, std::nullopt, 70},
                    RanksLoadCase{"dspark", {.tp_size = 3, .dp_size = 3, .ep_size = 3}, 3, 50}),
    testing::PrintToStringParamName());

TEST(Ranks, SpreadRequestsOverGroupsAndSendARepeatToTheGroupThatHasIt) {
  const TinyModel model("llama");
  EngineOptions options = WithCheckpoint(model, {.tp_size = 4, .dp_size = 4});
  options.max_running_requests = 4;
  RanksRig rig(options);
  std::mt19937_64 random;
  std::vector<Request> requests;
  for (int i = 0; i < 4; ++i) {
    requests.push_back({.prompt = RandomTokens(random, 130, 96), .max_tokens = 4});
    rig.Add(requests.back());
  }
  rig.harness.Advance();
  EXPECT_EQ(rig.driver->Stats().num_running, 4);
  for (const int i : {2, 0, 3, 1}) {
    rig.harness.Drain();
    rig.Add(requests[i]);
  }
  rig.harness.Drain();
  EXPECT_EQ(rig.driver->Stats().cached_tokens, 4 * kPageTokens);
}

TEST(Ranks, SettleOnTheLimitsOfTheOneWithLeastMemory) {
  const TinyModel model("deepseek_v3", R"({"max_position_embeddings": 65536})");
  EngineOptions options = model.options();
  options.parallel = {.tp_size = 2};
  options.max_running_requests = 2;
  options.chunked_prefill_size = 16;
  const auto devices = std::make_shared<DeferredDevices>();
  devices->free_bytes = [](int rank) { return size_t{rank == 1 ? 256U : 1024U} << 20; };
  EXPECT_EQ(RanksRig(options).driver->info().context_length, 65536);
  EXPECT_LT(RanksRig(options, devices).driver->info().context_length, 65536);

  devices->free_bytes = [](int rank) { return size_t{rank == 1 ? 1U : 1024U} << 20; };
  EXPECT_TRUE(FailsWith("rank 1: the model needs", [&] { Driver(options, devices); }));
}

TEST(Ranks, ReportTheCauseWhenOneFailsInAStep) {
  const TinyModel model("deepseek_v3");
  EngineOptions options = model.options();
  options.parallel = {.tp_size = 4};
  std::atomic<bool> broken = false;
  const auto devices = std::make_shared<DeferredDevices>();
  devices->after_sum = [&](int rank, const Tensor&) {
    if (rank == 2 && broken) Fail(ErrorCode::kInternal, "a bad kernel");
  };
  RanksRig rig(options, devices);
  rig.Add({.prompt = {5, 6, 7}, .max_tokens = 50});
  rig.harness.Advance();
  EXPECT_FALSE(rig.driver->lost_rank());
  broken = true;
  EXPECT_TRUE(FailsWith("rank 2: a bad kernel", [&] { rig.harness.Drain(); }));
  EXPECT_TRUE(rig.driver->lost_rank());
}

TEST(Ranks, GiveUpOnACollectiveThatHangsWhileAllAreAlive) {
  const TinyModel model("llama");
  EngineOptions options = model.options();
  options.parallel = {.tp_size = 2,
                      .silence_limit = std::chrono::milliseconds(1500),
                      .connect_limit = std::chrono::milliseconds(100)};
  const auto devices = std::make_shared<DeferredDevices>();
  devices->after_sum = [](int, const Tensor&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(600));
  };
  EXPECT_TRUE(FailsWith("NCCL_P2P_DISABLE=1", [&] { Driver(options, devices); }));
}

TEST(Ranks, StopRatherThanGoOnWithDifferentTokens) {
  // A head that is cut would give both the same logits.
  const TinyModel model("llama", R"({"tie_word_embeddings": true})");
  EngineOptions options = model.options();
  options.parallel = {.tp_size = 2};
  const auto devices = std::make_shared<DeferredDevices>();
  devices->after_sum = [](int rank, const Tensor& sum) {
    if (rank == 1 && sum.dtype == DType::kF32) sum.Row<float>(0)[0] += 50;
  };
  RanksRig rig(options, devices);
  rig.Add({.prompt = {5}, .sampling = {.temperature = 0}, .max_tokens = 50});
  EXPECT_TRUE(FailsWith("ranks 0 and 1 drew different tokens", [&] { rig.harness.Drain(); }));
}

}  // namespace
}  // namespace hadal
