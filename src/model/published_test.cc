// Checks against material that is not in the repository: the published configs, and trained
// miniatures with results from transformers. They are skipped without it.
#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/testing/errors.h"
#include "base/testing/shared_data.h"
#include "model/engram/token_classes.h"
#include "model/testing/model_runner.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

// What f32 evaluation in two orders leaves of a log-probability, with room to spare.
constexpr double kTolerance = 0.002;

class Shared : public SharedDataTest {
 protected:
  static ModelOptions Mini(const std::string& name) {
    return {.path = kSharedFolder / "minis" / name};
  }

  static ModelPlan Plan(const fs::path& config, KvCacheDtype cache = KvCacheDtype::kBf16) {
    return Model(*OpenReference(), {.path = kSharedFolder / "spec/configs" / config,
                                    .load_format = LoadFormat::kDummy,
                                    .kv_cache_dtype = cache,
                                    .use_drafter = config.string().ends_with("0731.json")})
        .plan();
  }
};

TEST_F(Shared, PlansMatchThePublishedSizes) {
  const struct {
    const char* config;
    double weight_gb;
    double token_gb;  // Weights that one token reads.
    int experts_per_token;
    int cache_bytes_per_token;
  } models[] = {
      {"not-verbatim/DeepSeek-R1-Distill-Qwen-1.5B.json", 3.55, 3.09, 0, 28672},
      {"not-verbatim/DeepSeek-V2-Lite.json", 31.41, 4.90, 6, 31104},
      {"DeepSeek-V3.json", 673.2, 37.7, 8, 70272},
      {"DeepSeek-R1.json", 673.2, 37.7, 8, 70272},
      {"DeepSeek-V3.2.json", 674.0, 38.6, 8, 70272 + 61 * 256},
      {"DeepSeek-V4-Flash.json", 156.0, 11.2, 6, 6880},
      {"DeepSeek-V4-Flash-0731.json", 166.9, 11.2, 6, 6880},
      {"DeepSeek-V4-Pro.json", 850.7, 39.7, 6, 9848},
      {"DeepSeek-V4.1-Flash.json", 298.6, 13.0, 6, 3200},
  };
  for (const auto& model : models) {
    SCOPED_TRACE(model.config);
    const ModelPlan plan = Plan(model.config);
    int64_t token_bytes = plan.step_weight_bytes;
    for (const LayerPlan& layer : plan.layers) {
      if (!layer.drafter) token_bytes += model.experts_per_token * layer.expert_bytes;
    }
    // The figures have three digits.
    EXPECT_NEAR(plan.weight_bytes / 1e9, model.weight_gb, 0.005 * model.weight_gb);
    EXPECT_NEAR(token_bytes / 1e9, model.token_gb, 0.005 * model.token_gb);
    EXPECT_EQ(plan.PageBytes() / kPageTokens, model.cache_bytes_per_token);
  }
  const ModelPlan packed = Plan("DeepSeek-V3.2.json", KvCacheDtype::kFp8E4m3);
  EXPECT_EQ(packed.CacheBytesRead(10000), 61 * (132 * 10000 + 656 * 2048));
  EXPECT_EQ(packed.WeightBytesRead(2049), packed.step_weight_bytes);
  EXPECT_GE(packed.step_weight_bytes - packed.WeightBytesRead(2048), int64_t{61} * 64 * 128 * 1536);
  const ModelPlan v41 = Plan("DeepSeek-V4.1-Flash.json", KvCacheDtype::kFp8E4m3);
  EXPECT_EQ(v41.PageBytes() / kPageTokens, 890);
  EXPECT_NEAR(v41.disk_table_bytes / 1e9, 202.76, 0.005);
  EXPECT_EQ(Plan("0xSero-DeepSeek-V4-Flash-0731-REAP.json").layers[0].n_routed_experts, 160);
  const LayerPlan quark = Plan("not-verbatim/synthetic-V2-Lite-MXFP4.json").layers[1];
  EXPECT_EQ(quark.attention_formats, std::vector{WeightFormat::kBf16});
  EXPECT_EQ(quark.expert_formats, std::vector{WeightFormat::kMxfp4});
}

TEST_F(Shared, NvidiasConfigsAnnounceNvfp4Experts) {
  for (const std::string name : {"V3.1", "V3.2", "V4-Flash"}) {
    const ModelPlan plan = Plan("nvidia-DeepSeek-" + name + "-NVFP4.json");
    EXPECT_EQ(plan.layers[5].expert_formats, std::vector{WeightFormat::kNvfp4}) << name;
  }
  const LayerPlan v4 = Plan("nvidia-DeepSeek-V4-Flash-NVFP4.json").layers[0];
  EXPECT_EQ(v4.attention_formats, Plan("DeepSeek-V4-Flash.json").layers[0].attention_formats);
}

TEST_F(Shared, UnsupportedConfigsAreRefusedByName) {
  for (const auto& entry : fs::directory_iterator(kSharedFolder / "spec/configs/native")) {
    EXPECT_TRUE(FailsWith("native inference", [&] { Plan("native" / entry.path().filename()); }));
  }
}

TEST_F(Shared, EngramsConstantsAreThePublishedOnes) {
  const EngramConfig real =
      ReadModelConfig(kSharedFolder / "spec/configs/DeepSeek-V4.1-Flash.json").v41.engram;
  EXPECT_EQ(real.tables[0].hash.multipliers[0], 76632096046245);
  EXPECT_EQ(real.tables[1].hash.multipliers[3], 82619226485591);
  EXPECT_EQ(real.tables[1].hash.primes[23], 16000889);

  const fs::path tokenizer = kSharedFolder / "minis/v41-flash/tokenizer.json";
  const nlohmann::json expected = ReadJsonFile(kSharedFolder / "minis/expected/v41-flash.json");
  EXPECT_EQ(ReadTokenClasses(tokenizer, 2048, 1592),
            expected.at("engram").at("classes").get<Tokens>());
  EXPECT_TRUE(FailsWith("has 1592 classes", [&] { ReadTokenClasses(tokenizer, 2048, 1593); }));
}

TEST_F(Shared, FusedSharedExpertsGiveTheSameLogits) {
  const Tokens tokens = {0, 431, 77, 1203, 9, 640, 88, 2001, 15, 300};
  for (const char* name : {"r1-mxfp4", "v2-bf16"}) {
    ModelOptions options = Mini(name);
    ModelRunner fused(options);
    options.fuse_shared_experts = false;
    ModelRunner unfused(options);
    for (const LayerPlan& layer : fused.model().plan().layers) {
      EXPECT_EQ(layer.fused, layer.n_routed_experts > 0 && !layer.drafter) << layer.name;
    }
    EXPECT_FALSE(unfused.model().plan().layers[1].fused);
    // Two slices of the shared FFN are summed in another order than the whole; logits reach 20.
    EXPECT_LE(MaxDifference(fused.Score(tokens, 16), unfused.Score(tokens, 16)), 1e-4) << name;
  }
}

class Miniature : public Shared, public testing::WithParamInterface<std::string> {
 protected:
  static nlohmann::json Expected() {
    return ReadJsonFile(kSharedFolder / "minis/expected" / (GetParam() + ".json"));
  }
};
class MiniatureDrafter : public Miniature {};

INSTANTIATE_TEST_SUITE_P(, Miniature,
                         testing::Values("v2-bf16", "v3-fp8", "r1-mxfp4", "v32-fp8", "v4-mtp",
                                         "v4-dspark", "v41-flash"));
INSTANTIATE_TEST_SUITE_P(, MiniatureDrafter,
                         testing::Values("v3-fp8", "r1-mxfp4", "v32-fp8", "v4-mtp", "v4-dspark",
                                         "v41-flash"));

TEST_P(Miniature, ScoresAsTransformersDoes) {
  // 257 tokens: past the window and the indexer's top k, with two HCA entries.
  const nlohmann::json scoring = Expected().at("scoring").at(1);
  const auto tokens = scoring.at("tokens").get<Tokens>();
  const auto expected = scoring.at("logprobs").get<std::vector<double>>();
  const LogitRows logits = ModelRunner(Mini(GetParam())).Score(tokens, 100);
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_NEAR(LogProbability(logits[i], tokens[i + 1]), expected[i], kTolerance) << i;
  }
}

TEST_P(MiniatureDrafter, DraftsAsThePyTorchModelDoes) {
  constexpr int kChunk = 7;
  const nlohmann::json draft = Expected().at("draft");
  const auto tokens = draft.at("tokens").get<Tokens>();
  const auto best = draft.at("best").get<std::vector<Tokens>>();
  const auto expected = draft.at("best_logprobs").get<std::vector<std::vector<double>>>();
  const int depth = static_cast<int>(best[0].size());
  std::vector<int> compared(depth);

  ModelRunner runner(Mini(GetParam()));
  for (int length = kChunk; length <= std::ssize(best); length += kChunk) {
    const int start = length - kChunk;
    runner.Step({{.position = start, .tokens = std::span(tokens).subspan(start, kChunk)}});
    runner.ExtendDrafter(std::span(tokens).subspan(start + 1, kChunk));
    const Drafts drafts = runner.Draft(
        {{.length = length, .last_row = kChunk - 1, .next_token = tokens[length]}}, depth);
    for (int i = 0; i < depth; ++i) {
      // The expected values are given the true token before them.
      if (i > 0 && drafts.tokens[i - 1] != tokens[length + i]) continue;
      ASSERT_NEAR(LogProbability(drafts.logits[i], best[length - 1][i]), expected[length - 1][i],
                  kTolerance)
          << "draft " << i << " after " << length << " tokens";
      ++compared[i];
    }
  }
  EXPECT_GT(std::ranges::min(compared), 0);
}

}  // namespace
}  // namespace hadal
