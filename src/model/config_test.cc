#include "model/config.h"

#include <gtest/gtest.h>

#include <cmath>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "model/config/rope.h"
#include "model/testing/tiny_config.h"
#include "model/weights/module_pattern.h"

namespace hadal {
namespace {

ModelConfig Parse(std::string_view name, std::string_view patch = "{}") {
  return ParseModelConfig(TinyConfig(name, patch));
}

TEST(Config, RoutingFollowsTheGenerationWhereTheConfigIsSilent) {
  const MoeConfig v2 = Parse("deepseek_v2", R"({"n_group": 4, "norm_topk_prob": true})").moe;
  EXPECT_EQ(v2.scoring_func, RouterScore::kSoftmax);
  EXPECT_EQ(v2.n_group, 1);
  EXPECT_FALSE(v2.norm_topk_prob || v2.has_correction_bias);

  const MoeConfig v3 = Parse("deepseek_v3").moe;
  EXPECT_EQ(v3.scoring_func, RouterScore::kSigmoid);
  EXPECT_EQ(v3.group_rank, GroupRank::kSumOfTwoBestKeys);
  EXPECT_EQ(v3.n_group, 4);
  EXPECT_TRUE(v3.norm_topk_prob && v3.has_correction_bias);

  const MoeConfig v4 = Parse("deepseek_v4").moe;
  EXPECT_EQ(v4.scoring_func, RouterScore::kSqrtSoftplus);
  EXPECT_EQ(v4.n_group, 1);
}

TEST(Config, RefusalsNameTheField) {
  const struct {
    const char* model;
    const char* patch;
    const char* message;
  } cases[] = {
      {"llama", R"({"model_type": "mamba"})", "model_type: 'mamba' is not supported"},
      {"llama", R"({"model_type": null, "n_layers": 27})", "native"},
      {"llama", R"({"hidden_size": null})", "hidden_size: this field is missing"},
      {"llama", R"({"hidden_size": "64"})", "hidden_size: expected an integer"},
      {"llama", R"({"vocab_size": 1e30})", "vocab_size: expected an integer"},
      {"llama", R"({"num_hidden_layers": 0})", "num_hidden_layers"},
      {"llama", R"({"rms_norm_eps": 0})", "rms_norm_eps"},
      {"llama", R"({"head_dim": 256})", "head_dim: 256 is not supported"},
      {"llama", R"({"num_attention_heads": 4, "num_key_value_heads": 3})", "must divide"},
      {"llama", R"({"hidden_act": "gelu"})", "hidden_act"},
      {"llama", R"({"rope_scaling": {"rope_type": "dynamic"}})", "rope_scaling.rope_type"},
      {"llama", R"({"quantization_config": {"quant_method": "awq"}})", "'awq' is not supported"},
      {"qwen2", R"({"use_sliding_window": true})", "use_sliding_window"},
      {"deepseek_v3", R"({"kv_lora_rank": 256})", "kv_lora_rank: 256 is not supported"},
      {"deepseek_v3", R"({"n_group": 3})", "n_group"},
      {"deepseek_v3", R"({"num_experts_per_tok": 5})", "topk_group"},
      {"deepseek_v3",
       R"({"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}})",
       "w4a8_awq"},
      {"deepseek_v3",
       R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}})",
       "weight_block_size"},
      {"deepseek_v32", R"({"q_lora_rank": null})", "q_lora_rank"},
      {"deepseek_v4", R"({"compress_ratios": [0, 4]})", "2 entries for 3 layers"},
      {"deepseek_v4", R"({"compress_ratios": [0, 2, 1]})", "compress_ratios: 2 is not supported"},
      {"deepseek_v41", R"({"compress_ratios": [0, 4, 4, 1, 1]})", "supports 0, 1 and 2"},
      {"deepseek_v41", R"({"kv_source_layer_ids": [3]})", "gives layer 1 no entries"},
      {"deepseek_v41", R"({"kv_source_layer_ids": [3, 1]})", "ascending"},
      {"deepseek_v41", R"({"index_source_layer_ids": [3, 4]})", "must include"},
      {"deepseek_v41", R"({"candidate_source_layer_id": 1})", "another ratio than layer 3"},
      {"deepseek_v41", R"({"candidate_topk_blocks": 2})", "candidate_topk_blocks"},
      {"deepseek_v41", R"({"engram_num_embeddings": [60, 121]})", "its table 120 rows"},
      {"dspark", R"({"dspark_block_size": 8})", "dspark_block_size"},
      {"dspark", R"({"dspark_target_layer_ids": [3]})", "dspark_target_layer_ids"},
  };
  for (const auto& bad : cases) {
    EXPECT_TRUE(FailsWith(bad.message, [&] { Parse(bad.model, bad.patch); }));
  }
  EXPECT_TRUE(FailsWith("expected a JSON object", [] { ParseModelConfig("[]"); }));
}

TEST(Config, V41sReleaseFollowsItsNameAndThenItsCode) {
  const TempFolder folder;
  const auto is_1017 = [&](const char* name, std::string_view code = "") {
    WriteFile(folder.path() / name / "config.json", TinyConfig("deepseek_v41"));
    if (!code.empty()) WriteFile(folder.path() / name / "inference/model.py", code);
    return ReadModelConfig(folder.path() / name).v41.rounds_attention_output;
  };
  EXPECT_TRUE(is_1017("DeepSeek-V4.1-Flash-1017/"));
  EXPECT_FALSE(is_1017("DeepSeek-V4.1-Flash", "act_quant(o, 32)"));
  EXPECT_FALSE(is_1017("models--deepseek-ai--DeepSeek-V4.1-Flash/snapshots/ab1017"));
  EXPECT_FALSE(is_1017("old", "act_quant(kv, 32)"));
  EXPECT_TRUE(is_1017("new", "act_quant(o, 32)"));
  EXPECT_TRUE(is_1017("unknown"));
}

TEST(Config, ReadsTheFilesBesideIt) {
  const TempFolder folder;
  WriteFile(folder.path() / "model.onnx", "");
  EXPECT_TRUE(FailsWith("ONNX format", [&] { ReadModelConfig(folder.path()); }));
  EXPECT_TRUE(FailsWith("ONNX format", [&] { ReadModelConfig(folder.path() / "model.onnx"); }));

  WriteFile(folder.path() / "config.json",
            "\xEF\xBB\xBF" + TinyConfig("qwen2", R"({"model_type": "Qwen2", "new_field": []})"));
  WriteFile(folder.path() / "generation_config.json", R"({"eos_token_id": [7, 1, 5000]})");
  EXPECT_EQ(ReadModelConfig(folder.path()).eos_token_ids, (std::vector{1, 7}));

  WriteFile(folder.path() / "hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})");
  EXPECT_EQ(ReadModelConfig(folder.path()).quantization.linear, WeightFormat::kNvfp4);
}

TEST(Config, ReadsV4AsTransformersSavesIt) {
  const ModelConfig config = Parse("deepseek_v4", R"({
    "compress_ratios": null, "num_hash_layers": null, "rope_scaling": null,
    "layer_types": ["heavily_compressed_attention", "sliding_attention",
                    "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "hash_moe", "moe"],
    "rope_parameters": {"main": {"rope_type": "default", "rope_theta": 500},
                        "compress": {"rope_type": "yarn", "rope_theta": 9000, "factor": 16}}})");
  EXPECT_EQ(config.v4.compress_ratios, (std::vector{128, 0, 4}));
  EXPECT_EQ(config.moe.num_hash_layers, 2);
  EXPECT_EQ(config.rope.theta, 500);
  EXPECT_EQ(config.v4.compress_rope.theta, 9000);
  EXPECT_EQ(config.v4.compress_rope.factor, 16);
}

TEST(Rope, YarnMatchesThePublishedModels) {
  const auto expect_table = [](const RopeConfig& rope, float f1, float f16, float f31) {
    const std::vector<float> table = RopeFrequencies(rope, 64);
    EXPECT_FLOAT_EQ(table[1], f1);
    EXPECT_FLOAT_EQ(table[16], f16);
    EXPECT_FLOAT_EQ(table[31], f31);
    EXPECT_EQ(rope.magnitude, 1);
  };
  const RopeConfig v3 = Parse("deepseek_v3").rope;
  expect_table(v3, 0.74989421F, 0.0055F, 3.3338036e-6F);
  EXPECT_NEAR(v3.softmax_boost / std::sqrt(192), 0.13523378, 1e-8);  // Its last digit.

  const ModelConfig v4 =
      Parse("deepseek_v4",
            R"({"rope_scaling": {"factor": 16, "original_max_position_embeddings": 65536}})");
  expect_table(v4.v4.compress_rope, 0.68765602F, 0.002265625F, 5.6805290e-7F);
  expect_table(v4.rope, 0.74989421F, 0.01F, 1.3335214e-4F);
}

TEST(Rope, Llama3SlowsOnlyTheLongWaves) {
  const RopeConfig rope = Parse("llama", R"({"rope_parameters": {
    "rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1,
    "high_freq_factor": 4, "original_max_position_embeddings": 8192}})")
                              .rope;
  const std::vector<float> table = RopeFrequencies(rope, 128);
  const auto slowdown = [&](int pair) { return std::pow(500000, -pair / 64.0) / table[pair]; };
  // The table is f32, so a millionth of a value is rounding.
  EXPECT_NEAR(slowdown(28), 1, 1e-6);
  EXPECT_GT(slowdown(29), 1.1);
  EXPECT_LT(slowdown(34), 7);
  EXPECT_NEAR(slowdown(35), 8, 1e-5);
}

TEST(Quantization, QuarkRulesKeepTheOrderOfTheFile) {
  std::string text = TinyConfig("deepseek_v3");
  text.insert(1, R"("quantization_config": {"quant_method": "quark",
    "layer_quant_config": {"z*": {"weight": {"dtype": "fp8_e4m3"}}, "a*": {"weight": null}},
    "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}},
    "exclude": ["lm_head"]},)");
  const QuantizationConfig quantization = ParseModelConfig(text).quantization;
  EXPECT_EQ(quantization.linear, WeightFormat::kMxfp4);
  ASSERT_EQ(quantization.rules.size(), 3);
  EXPECT_EQ(quantization.rules[0].pattern, "lm_head");
  EXPECT_EQ(quantization.rules[1].format, WeightFormat::kFp8Channel);
  EXPECT_EQ(quantization.rules[2].format, WeightFormat::kBf16);
}

TEST(Quantization, PatternsMatchWholeComponents) {
  const auto matches = [](const char* pattern, const char* module) {
    return CompileModulePattern(pattern)(module);
  };
  EXPECT_TRUE(matches("mlp.gate", "model.layers.6.mlp.gate"));
  EXPECT_FALSE(matches("mlp.gate", "model.layers.6.mlp.gate_proj"));
  EXPECT_FALSE(matches("layers.6", "model.layers.61.mlp.gate"));
  EXPECT_TRUE(matches("*self_attn*", "model.layers.6.self_attn.o_proj"));
  EXPECT_TRUE(matches(R"(re:model\.layers\.\d+\.mlp)", "model.layers.61.mlp.gate"));
  EXPECT_FALSE(matches("re:layers", "model.layers.61.mlp.gate"));
  EXPECT_TRUE(FailsWith("not a regular expression", [&] { matches("re:(", ""); }));
}

}  // namespace
}  // namespace hadal
