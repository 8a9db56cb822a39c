// A GGUF conversion without loss gives the very logits and drafts of its safetensors checkpoint.
#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "base/json.h"
#include "base/numeric.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/metadata.h"
#include "checkpoint/row_table.h"
#include "engine/testing/random_checkpoint.h"
#include "model/config/rope.h"
#include "model/gguf/engram_tables.h"
#include "model/testing/convert_to_gguf.h"
#include "model/testing/model_runner.h"
#include "model/testing/tiny_config.h"

namespace hadal {
namespace {

// These say what TinyConfig does.
constexpr std::string_view kCommonKeys = R"({
  "vocab_size": 96, "embedding_length": 64, "block_count": 2, "attention.head_count": 2,
  "attention.head_count_kv": 1, "feed_forward_length": 96, "context_length": 4096,
  "attention.layer_norm_rms_epsilon": 1e-6})";
constexpr std::string_view kMoeKeys = R"({
  "expert_count": 8, "expert_shared_count": 2, "expert_used_count": 2, "expert_weights_scale": 2.5,
  "expert_feed_forward_length": 32, "rope.dimension_count": 64, "rope.scaling.type": "yarn",
  "rope.scaling.factor": 40, "rope.scaling.original_context_length": 4096})";
constexpr std::string_view kMlaKeys = R"({
  "leading_dense_block_count": 1, "attention.kv_lora_rank": 512, "attention.key_length": 192,
  "attention.value_length": 128, "rope.scaling.yarn_log_multiplier": 0.1})";
constexpr std::string_view kIndexerKeys = R"({
  "attention.q_lora_rank": 32, "expert_weights_norm": true, "attention.indexer.head_count": 8,
  "attention.indexer.top_k": 16})";
constexpr std::string_view kV4Keys = R"({
  "block_count": 3, "attention.compress_ratios": [0, 4, 128, 0], "hash_layer_count": 1,
  "attention.key_length": 512, "attention.sliding_window": 16, "attention.output_group_count": 2,
  "attention.output_lora_rank": 32, "swiglu_clamp_exp": [2.0, 2.0, 2.0]})";
constexpr std::string_view kV41Keys = R"({
  "block_count": 5, "attention.compress_ratios": [0, 2, 2, 1, 1], "hash_layer_count": 0})";

class GgufModelTest : public testing::Test {
 protected:
  void Convert(std::string_view name, const std::string& architecture,
               std::initializer_list<std::string_view> keys, std::string_view patch = "{}") {
    WriteFile(Source() / "config.json", TinyConfig(name, patch));
    WriteRandomCheckpoint(Source());
    model = ConvertToGguf(Source() / "model.safetensors");
    AddGgufKeys(architecture, kCommonKeys, model);
    for (const std::string_view more : keys) AddGgufKeys(architecture, more, model);
  }

  // The logits of a text, and then of the drafts that follow it.
  static LogitRows Run(const std::filesystem::path& path, int drafts) {
    ModelRunner runner({.path = path, .max_tokens = 32});
    Tokens tokens(21);
    for (int i = 0; i < 21; ++i) tokens[i] = (i * 37 + 5) % 96;
    LogitRows logits = runner.Step({{.tokens = std::span(tokens).first(20)}});
    if (drafts == 0) return logits;
    runner.ExtendDrafter(std::span(tokens).last(20));
    const LogitRows more = runner.Draft({{1, 20, 19, tokens.back()}}, drafts).logits;
    logits.insert(logits.end(), more.begin(), more.end());
    return logits;
  }

  float Difference(int drafts = 0) const {
    return MaxDifference(Run(model.Write(At("m.gguf")), drafts), Run(Source(), drafts));
  }
  testing::AssertionResult Refuses(std::string_view words) const {
    return FailsWith(words, [&] { Run(model.Write(At("m.gguf")), 0); });
  }

  // From "mtp.N." to a file of its own.
  void WriteDspark(std::string_view keys) {
    GgufDraft drafter = {{{"tokenizer.ggml.mask_token_id", 2}}};
    AddGgufKeys("dflash", R"({"block_count": 2, "block_size": 5, "embedding_length": 64,
                              "hyper_connection.count": 4})",
                drafter);
    AddGgufKeys("dflash", keys, drafter);
    for (const auto& [from, to] : {std::pair{"mtp.0.main_proj", "fc"},
                                   {"mtp.0.main_norm", "enc.output_norm"},
                                   {"mtp.1.norm", "output_norm"},
                                   {"mtp.1.hc_head", "output_hc"},
                                   {"mtp.1.markov_head.", ""},
                                   {"mtp.1.confidence_head.proj", "conf_proj"},
                                   {"mtp.", "blk."}}) {
      MoveTensors(from, to, model, drafter);
    }
    drafter.Write(At("dspark-m.gguf"));
  }

  void ConvertV41() {
    Convert("deepseek_v41", "deepseek41", {kMoeKeys, kIndexerKeys, kV4Keys, kV41Keys});
    WriteDspark(R"({"target_layers": [2, 4], "expert_count": 4, "expert_used_count": 1,
                    "hyper_connection.single_pass": true})");
    for (int id = 0; id < 96; ++id) classes.push_back(id % 4);
    for (const EngramConfig::Table& table : ReadModelConfig(Source()).v41.engram.tables) {
      for (int i = 0; i < 3; ++i) multipliers.push_back(table.hash.multipliers[i]);
    }
  }

  void Rename(std::string_view from, std::string_view to) { MoveTensors(from, to, model, model); }
  std::filesystem::path Source() const { return folder_.path() / "source"; }
  std::filesystem::path At(const char* name) const { return folder_.path() / "a/b" / name; }

  GgufDraft model;
  std::vector<int64_t> classes, multipliers;

 private:
  TempFolder folder_;
};

TEST_F(GgufModelTest, LlamaWithPairedRowsBiasesAndATiedHead) {
  Convert("llama", "llama", {}, R"({"attention_bias": true, "tie_word_embeddings": true})");
  EXPECT_GT(Difference(), 0.01);
  PairRotaryRows(32, model);
  EXPECT_EQ(Difference(), 0);
}

TEST_F(GgufModelTest, Llama3KeepsItsScalingInATensor) {
  Convert("llama", "llama", {},
          R"({"rope_scaling": {"rope_type": "llama3", "factor": 8,
                               "original_max_position_embeddings": 32}})");
  PairRotaryRows(32, model);
  EXPECT_GT(Difference(), 0.01);
  std::vector<float> divisors = RopeFrequencies({}, 32);
  const std::vector<float> scaled = RopeFrequencies(ReadModelConfig(Source()).rope, 32);
  for (int i = 0; i < 16; ++i) divisors[i] /= scaled[i];
  model.tensors["rope_freqs.weight"] = {{16}, BytesOfValues(divisors)};
  EXPECT_LT(Difference(), 1e-5);  // The frequencies are rounded twice.
}

TEST_F(GgufModelTest, Qwen2) {
  Convert("qwen2", "qwen2", {});
  EXPECT_EQ(Difference(), 0);
}

TEST_F(GgufModelTest, Qwen3WithYarnWhoseGainIsCancelled) {
  Convert("qwen3", "qwen3",
          {R"({"attention.key_length": 128, "rope.scaling.type": "yarn", "rope.scaling.factor": 4,
               "rope.scaling.original_context_length": 64,
               "rope.scaling.yarn_attn_factor": 0.87824886})"},
          R"({"rope_scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.87824886,
                               "original_max_position_embeddings": 64}})");
  EXPECT_NEAR(ReadModelConfig(Source()).rope.magnitude, 1, 1e-7);
  EXPECT_LT(Difference(), 1e-5);  // The file has the factor in F32.
}

TEST_F(GgufModelTest, V2AsEarlyFilesHaveItAndWithFusedExperts) {
  Convert("deepseek_v2", "deepseek2", {kMoeKeys, kMlaKeys});
  EXPECT_EQ(Difference(), 0);
  JoinTensors("gate_exps", "up_exps", "gate_up_exps", 8, model);
  EXPECT_EQ(Difference(), 0);
}

TEST_F(GgufModelTest, V32WithASplitLatentAndItsMtpLayerInsideOrApart) {
  Convert("deepseek_v32", "deepseek32",
          {kMoeKeys, kMlaKeys, kIndexerKeys,
           R"({"block_count": 3, "nextn_predict_layers": 1, "expert_gating_func": 2,
               "expert_group_count": 4, "expert_group_used_count": 2, "attention.key_length": 576,
               "attention.key_length_mla": 192})"});
  SplitLatentUp(model);
  for (const std::string name : {"eh_proj", "enorm", "hnorm"}) Rename(name, "nextn." + name);
  Rename("shared_head.", "nextn.shared_head_");
  EXPECT_EQ(Difference(2), 0);
  GgufDraft drafter = {model.keys};
  MoveTensors("blk.2.", "blk.2.", model, drafter);
  drafter.Write(At("mtp-m.gguf"));
  EXPECT_EQ(Difference(2), 0);
}

TEST_F(GgufModelTest, V4WithTheMtpFileOfDs4OrOfLlamaCpp) {
  Convert("deepseek_v4", "deepseek4",
          {kMoeKeys, kIndexerKeys, kV4Keys, R"({"nextn_predict_layers": 1})"});
  GgufDraft drafter = {{{"general.architecture", "deepseek4_mtp_support"}}};
  MoveTensors("mtp.", "mtp.", model, drafter);
  drafter.Write(At("m-MTP-F32.gguf"));
  EXPECT_EQ(Difference(2), 0);

  drafter.keys = model.keys;
  drafter.keys["deepseek4.block_count"] = 4;
  JoinTensors("e_proj", "h_proj", "nextn.eh_proj", 64, drafter);
  for (const auto& [from, to] : {std::pair{"enorm", "nextn.enorm"},
                                 {"hnorm", "nextn.hnorm"},
                                 {"0.norm", "0.nextn.shared_head_norm"},
                                 {"mtp.0.hc_head", "output_hc"},
                                 {"mtp.0.", "blk.3."}}) {
    MoveTensors(from, to, drafter, drafter);
  }
  drafter.tensors["output_norm.weight"] = model.tensors["output_norm.weight"];
  drafter.Write(At("m-MTP-F32.gguf"));
  EXPECT_EQ(Difference(2), 0);
}

TEST_F(GgufModelTest, V4WithDspark) {
  Convert("dspark", "deepseek4", {kMoeKeys, kIndexerKeys, kV4Keys});
  WriteDspark(R"({"target_layers": [2, 3]})");
  EXPECT_EQ(Difference(5), 0);
}

TEST_F(GgufModelTest, V41OfLlamaCpp) {
  ConvertV41();
  AddGgufKeys("deepseek41", R"({
    "attention.kv_source_layers": [1, 3], "attention.indexer.source_layers": [1, 3, 4],
    "attention.indexer.candidate_source_layer": 3, "attention.indexer.candidate_top_k_blocks": 3,
    "ple.layers": [0, 2], "ple.ngram_size": 3, "ple.heads_per_ngram": 2, "engram.pad_token_id": 2,
    "ple.head_vocab_sizes": [11, 13, 17, 19, 23, 29, 31, 37], "embedding_length_per_layer_input": 32,
    "ple.head_offsets": [0, 11, 24, 41, 60, 83, 112, 143]})",
              model);
  model.keys["deepseek41.engram.token_map"] = classes;
  model.keys["deepseek41.ple.layer_multipliers"] = multipliers;
  JoinTensors("blk.0.engram_embd", "blk.2.engram_embd", "per_layer_token_embd", 1, model);
  for (const std::string layer : {"blk.0.", "blk.2."}) {
    std::string keys = model.tensors.extract(layer + "engram_k_norm.weight").mapped().bytes;
    std::string& gate = model.tensors[layer + "engram_q_norm.weight"].bytes;
    for (size_t i = 0; i < gate.size() / 4; ++i) {
      reinterpret_cast<float*>(gate.data())[i] *= reinterpret_cast<float*>(keys.data())[i];
    }
  }
  Rename("engram_q_norm", "engram_gate");
  EXPECT_LT(Difference(5), 1e-4);  // Two gains are multiplied in another order.
  EXPECT_EQ(ModelMetadata(At("m.gguf")).Notes().size(), 1);  // Of the drafter.
  model.keys["deepseek41.ple.layer_multipliers"][1] = 3;
  EXPECT_TRUE(Refuses("ple.layer_multipliers: differs"));
}

TEST_F(GgufModelTest, V41OfDs4) {
  ConvertV41();
  model.keys = {{"general.architecture", "deepseek41"},
                {"deepseek41.config", TinyConfig("deepseek_v41")},
                {"deepseek41.engram.token_map", classes},
                {"deepseek41.engram.multipliers", multipliers},
                {"deepseek41.engram.pad_id", 2}};
  EXPECT_EQ(Difference(5), 0);
}

TEST_F(GgufModelTest, V41WithItsTablesInAFileOfTheirOwn) {
  ConvertV41();
  AddGgufKeys("deepseek41", R"({
    "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4], "engram.file": "t.gguf",
    "attention.candidate_source_layer_id": 3, "attention.candidate_topk_blocks": 3,
    "engram.layer_ids": [0, 2], "engram.num_embeddings": [60, 120], "engram_max_ngram_size": 3,
    "engram_n_heads": 2, "engram_head_dim": 32, "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 4})",
              model);
  model.tensors["engram_token_map.weight"] = {{96}, BytesOfValues(classes), kGgufI64};
  model.tensors["engram_multipliers.weight"] = {{2, 3}, BytesOfValues(multipliers), kGgufI64};
  Rename("engram_kv", "engram_wkv");
  Rename("engram_q_norm", "engram_q");
  Rename("engram_k_norm", "engram_k");
  GgufDraft tables;
  MoveTensors("engram_embd", "engram_embd", model, tables);
  EXPECT_TRUE(Refuses("Engram tables are missing: t.gguf"));
  tables.Write(At("t.gguf"));
  EXPECT_EQ(Difference(5), 0);
}

TEST_F(GgufModelTest, EngramRowsAreReadInEveryLayout) {
  // Row r holds 3 * 2^(r + its block), in two blocks.
  const auto scale = [](int row, int block) { return static_cast<char>(127 + row + block); };
  const std::string codes(32, static_cast<char>(FloatToE4m3(3)));
  GgufDraft::Tensor after = {{40, 66}, "", kGgufI8};
  GgufDraft::Tensor before = {{40, 64}, "", kGgufE4m3};
  GgufDraft::Tensor mxfp4 = {{40, 64}, "", 39};
  for (int row = 0; row < 40; ++row) {
    after.bytes += codes + codes + scale(row, 0) + scale(row, 1);
    for (const int block : {0, 1}) {
      before.bytes += scale(row, block) + codes;
      mxfp4.bytes += scale(row, block) + std::string(16, static_cast<char>(17 * FloatToE2m1(3)));
    }
  }
  for (const GgufDraft::Tensor& tensor : {after, before, mxfp4}) {
    model = {{{"general.architecture", "deepseek41"}}, {{"per_layer_token_embd.weight", tensor}}};
    const EngramConfig engram = {.tables = {{1, 30}, {4, 10}}, .head_dim = 64};
    RowTable table(LocateEngramTable(GgufModel(model.Write(At("m.gguf"))).main, engram, 4), 10, 64);
    table.Open();
    std::array<float, 64> row;
    table.Read(std::array{2}, Tensor::Dense(row.data(), DType::kF32, 1, 64));
    EXPECT_EQ(row[31], 3 * 0x1p32F) << tensor.type;
    EXPECT_EQ(row[32], 3 * 0x1p33F) << tensor.type;
  }
}

TEST_F(GgufModelTest, MatricesInE4m3TakeTheirScale) {
  Convert("qwen2", "qwen2", {});
  GgufDraft::Tensor& head = model.tensors["output.weight"];
  GgufDraft::Tensor narrow = {head.shape, "", kGgufE4m3};
  for (size_t i = 0; i < head.bytes.size() / 4; ++i) {
    float& value = reinterpret_cast<float*>(head.bytes.data())[i];
    narrow.bytes += static_cast<char>(FloatToE4m3(value * 8));
    value = E4m3ToFloat(narrow.bytes.back()) / 8;
  }
  const LogitRows wide = Run(model.Write(At("m.gguf")), 0);
  head = narrow;
  model.tensors["output.scale"] = {{1}, BytesOfValues<float>({0.125F})};
  EXPECT_EQ(MaxDifference(Run(model.Write(At("m.gguf")), 0), wide), 0);
}

TEST_F(GgufModelTest, RandomWeightsTakeEachTensorsType) {
  Convert("deepseek_v2", "deepseek2", {kMoeKeys, kMlaKeys});
  for (auto& [name, tensor] : model.tensors) {
    if (name.find("down_exps") != std::string::npos) tensor.type = 2;
    std::ranges::fill(tensor.bytes, '\xff');  // Not numbers, were they read.
  }
  ModelRunner runner({.path = model.Write(At("m.gguf")), .load_format = LoadFormat::kDummy});
  EXPECT_EQ(TraitsOf(runner.model().plan().layers[1].expert_formats.back()).name, "Q4_0");
  const std::vector<float> logits = runner.Score(std::array{1, 2, 3}, 3).back();
  EXPECT_GT(std::inner_product(logits.begin(), logits.end(), logits.begin(), 0.0), 1);
}

TEST_F(GgufModelTest, NothingThatWouldChangeResultsIsDropped) {
  Convert("qwen2", "qwen2", {});
  const GgufDraft good = model;
  const auto refuses_keys = [&](std::string_view keys, std::string_view words) {
    model = good;
    AddGgufKeys("qwen2", keys, model);
    return Refuses(words);
  };
  EXPECT_TRUE(refuses_keys(R"({"final_logit_softcapping": 30})", "softcapping: 30 is not supp"));
  EXPECT_TRUE(refuses_keys(R"({"rope.dimension_count": 16})", "rope.dimension_count: 16"));
  EXPECT_TRUE(refuses_keys(R"({"attention.head_count": [2, 1]})", "head_count: its items differ"));
  EXPECT_TRUE(refuses_keys(R"({"feed_forward_length": 64})", "blk.0.ffn_gate.weight: expected"));
  EXPECT_TRUE(refuses_keys(R"({"block_count": 3})", "blk.2.attn_norm: this tensor is missing"));
  EXPECT_TRUE(refuses_keys(R"({"block_count": 1})", "the model has no use for this tensor"));
  model = good;
  model.tensors["blk.0.ffn_up.bias"] = model.tensors["output_norm.weight"];
  EXPECT_TRUE(Refuses("blk.0.ffn_up.bias: the model has no use"));
  model = good;
  model.keys["qwen2.novelty"] = 1;
  EXPECT_TRUE(ModelMetadata(model.Write(At("m.gguf"))).Notes().at(0).ends_with("qwen2.novelty"));
}

}  // namespace
}  // namespace hadal
