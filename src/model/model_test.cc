// Equivalences on tiny models with random weights, and the refusal of broken checkpoints.
#include "model/model.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/testing/write_safetensors.h"
#include "model/testing/model_runner.h"
#include "model/testing/tiny_config.h"

namespace hadal {
namespace {

// The same f32 terms, at most summed in another order; logits are of order 1.
constexpr float kReorderTolerance = 1e-5F;

Tokens RandomTokens(int count, uint64_t seed, int vocab_size = 96) {
  Tokens tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = MixBits(MixBits(seed) + i) % vocab_size;
  return tokens;
}

LogitRows SomeRows(const LogitRows& rows, int first, int count) {
  return {rows.begin() + first, rows.begin() + first + count};
}

class TinyModel : public testing::Test {
 protected:
  ModelOptions Options(std::string_view name, std::string_view patch = "{}") const {
    WriteFile(folder_.path() / "config.json", TinyConfig(name, patch));
    return {.path = folder_.path(), .load_format = LoadFormat::kDummy, .max_tokens = 256};
  }
  static ModelPlan Plan(const ModelOptions& options) {
    return Model(*OpenReference(), options).plan();
  }

 private:
  TempFolder folder_;
};

class EveryArchitecture : public TinyModel, public testing::WithParamInterface<const char*> {};
class EveryDrafter : public EveryArchitecture {};

std::string NameOfParam(const testing::TestParamInfo<const char*>& info) { return info.param; }
INSTANTIATE_TEST_SUITE_P(, EveryArchitecture,
                         testing::Values("llama", "qwen2", "qwen3", "deepseek_v2", "deepseek_v3",
                                         "deepseek_v32", "deepseek_v4", "deepseek_v41"),
                         NameOfParam);
INSTANTIATE_TEST_SUITE_P(, EveryDrafter,
                         testing::Values("deepseek_v3", "deepseek_v32", "deepseek_v4", "dspark",
                                         "deepseek_v41"),
                         NameOfParam);

TEST_P(EveryArchitecture, ChunkedPrefillEqualsWhole) {
  ModelOptions options = Options(GetParam());
  if (std::string_view(GetParam()).starts_with("deepseek_v3")) {
    options.kv_cache_dtype = KvCacheDtype::kFp8E4m3;
  }
  const Tokens tokens = RandomTokens(140, 1);
  const LogitRows whole = ModelRunner(options).Score(tokens, 256);
  EXPECT_LE(MaxDifference(ModelRunner(options).Score(tokens, 13), whole), kReorderTolerance);
}

TEST_P(EveryArchitecture, DecodeBesidePrefillAndAfterARollbackEqualsAlone) {
  const Tokens a = RandomTokens(30, 1), b = RandomTokens(9, 2), wrong = RandomTokens(4, 3);
  ModelRunner runner(Options(GetParam()));
  const LogitRows a_alone = runner.Score(a, 256), b_alone = runner.Score(b, 256);

  runner.Step({{.slot = 2, .tokens = std::span(a).first(26)}});
  runner.Step({{.slot = 2, .position = 26, .tokens = wrong, .decode = true}});
  const LogitRows mixed =
      runner.Step({{.slot = 2, .position = 26, .tokens = std::span(a).last(4), .decode = true},
                   {.slot = 1, .tokens = b}});
  EXPECT_LE(MaxDifference(SomeRows(mixed, 0, 4), SomeRows(a_alone, 26, 4)), kReorderTolerance);
  EXPECT_LE(MaxDifference(SomeRows(mixed, 4, 9), b_alone), kReorderTolerance);
}

TEST_P(EveryDrafter, DraftsDependOnNeitherTheBatchNorRejectedRowsNorTheDepth) {
  const Tokens a = RandomTokens(24, 1), b = RandomTokens(8, 2);
  ModelRunner runner(Options(GetParam()));
  const auto draft_alone = [&](std::span<const int32_t> tokens, int length) {
    runner.Step({{.tokens = tokens.first(length)}});
    runner.ExtendDrafter(tokens.subspan(1, length));
    return runner.Draft({{.length = length, .last_row = length - 1, .next_token = tokens[length]}},
                        4);
  };
  const Drafts a_alone = draft_alone(a, 21), b_alone = draft_alone(b, 7);

  runner.Step({{.slot = 2, .tokens = std::span(a).first(19)}});
  runner.ExtendDrafter(std::span(a).subspan(1, 19));
  const Tokens verified = {a[19], a[20], 5, 6};
  runner.Step({{.slot = 2, .position = 19, .tokens = verified, .decode = true},
               {.slot = 1, .tokens = std::span(b).first(7)}});
  Tokens next = {a[20], a[21], 7, 8};
  next.insert(next.end(), b.begin() + 1, b.end());
  runner.ExtendDrafter(next);
  const Drafts both = runner.Draft({{2, 21, 1, a[21]}, {1, 7, 10, b[7]}}, 3);

  EXPECT_LE(MaxDifference(SomeRows(both.logits, 0, 3), SomeRows(a_alone.logits, 0, 3)),
            kReorderTolerance);
  EXPECT_LE(MaxDifference(SomeRows(both.logits, 3, 3), SomeRows(b_alone.logits, 0, 3)),
            kReorderTolerance);
  for (size_t i = 0; i < both.tokens.size(); ++i) {
    EXPECT_EQ(both.tokens[i], std::ranges::max_element(both.logits[i]) - both.logits[i].begin());
  }
}

// The last row of a prompt of 150 tokens, a decode step and its drafts. Another prompt was in the
// slot.
LogitRows AfterAPrompt(ModelRunner& runner, int chunk, int needed_from, bool beside_others) {
  const Tokens tokens = RandomTokens(151, 1), other = RandomTokens(90, 2);
  runner.Score(other, 256);
  LogitRows results;
  for (int position = 0, step = 0; position < 150; position += chunk, ++step) {
    std::vector<Feed> feeds;
    if (beside_others) {
      feeds.push_back({2, step, std::span(other).subspan(step, 1), step % 3 == 0, step % 2 * 900});
    }
    const auto some = std::span(tokens).subspan(position, std::min(chunk, 150 - position));
    feeds.push_back({.position = position, .tokens = some, .needed_from = needed_from});
    const LogitRows rows = runner.Step(feeds);
    runner.ExtendDrafter(Tokens(rows.size()));
    results = {rows.back()};
  }
  results.push_back(runner.Step({{1, 150, std::span(tokens).last(1), true}}).front());
  runner.ExtendDrafter(Tokens(1));
  const LogitRows drafts = runner.Draft({{1, 151, 0, 5}}, 3).logits;
  results.insert(results.end(), drafts.begin(), drafts.end());
  return results;
}

TEST_F(TinyModel, UpperLayersLeaveOutOnlyTheRowsThatChangeNothing) {
  ModelOptions options = Options("deepseek_v41");
  ModelRunner runner(options);
  EXPECT_EQ(runner.model().plan().tail_tokens, 48);
  const LogitRows whole = AfterAPrompt(runner, 256, 0, false);
  for (const int chunk : {7, 61, 150}) {
    for (const bool beside_others : {false, true}) {
      EXPECT_LE(MaxDifference(AfterAPrompt(runner, chunk, 150, beside_others), whole),
                kReorderTolerance);
    }
  }

  runner.model().CountExperts(true);
  runner.Step({{.tokens = RandomTokens(150, 1), .needed_from = 150}});
  const auto counts = runner.model().TakeExpertCounts();
  const auto rows_of = [&](int layer) {
    return std::reduce(counts[layer].begin(), counts[layer].end()) / 2;
  };
  EXPECT_EQ((std::vector{rows_of(2), rows_of(3), rows_of(4)}), (std::vector{150, 48, 32}));

  options.approximate_tail = 16;
  ModelRunner approximate(options);
  const LogitRows rough = AfterAPrompt(approximate, 256, 150, false);
  EXPECT_GT(MaxDifference(rough, whole), 10 * kReorderTolerance);
  EXPECT_LE(MaxDifference(AfterAPrompt(approximate, 61, 150, false), rough), kReorderTolerance);
}

TEST_F(TinyModel, RandomWeightsSpreadTokensOverTheExperts) {
  for (const char* name : {"deepseek_v2", "deepseek_v3", "deepseek_v4"}) {
    ModelRunner runner(Options(name, R"({"hidden_size": 256, "vocab_size": 512})"));
    runner.model().CountExperts(true);
    runner.Score(RandomTokens(256, 1, 512), 256);
    const std::vector<int32_t> counts = runner.model().TakeExpertCounts()[1];
    EXPECT_EQ(std::accumulate(counts.begin(), counts.end(), 0), 2 * 256);
    // Each expert expects 64 choices, with a deviation of about 9 as tokens repeat.
    EXPECT_GT(std::ranges::min(counts), 32) << name;
    EXPECT_LT(std::ranges::max(counts), 96) << name;
    EXPECT_EQ(runner.model().TakeExpertCounts()[1], std::vector<int32_t>(8));
  }
}

TEST_F(TinyModel, FusionIsDecidedForEachLayer) {
  const ModelPlan quark = Plan(Options("deepseek_v3", R"({"quantization_config": {
    "quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}},
    "layer_quant_config": {"*layers.2.mlp.shared*": {"weight": {"dtype": "fp8_e4m3"}}}}})"));
  EXPECT_TRUE(quark.layers[1].fused);
  EXPECT_FALSE(quark.layers[2].fused);
  EXPECT_EQ(quark.layers[2].shared_formats, std::vector{WeightFormat::kFp8Channel});

  const ModelPlan fp8 =
      Plan(Options("deepseek_v3", R"({"quantization_config": {"quant_method": "fp8"}})"));
  EXPECT_FALSE(fp8.layers[1].fused);
  EXPECT_NE(fp8.layers[1].unfused_reason.find("cuts the scale blocks"), std::string::npos);
}

TEST_F(TinyModel, OptionsShapeThePlan) {
  ModelOptions options = Options("dspark");
  options.num_layers = 2;
  options.kv_cache_dtype = KvCacheDtype::kFp8E4m3;
  const ModelPlan plan = Plan(options);
  EXPECT_EQ(plan.drafter.kind, DrafterKind::kDspark);
  EXPECT_EQ(plan.layers.size(), 2 + 2);
  EXPECT_EQ(plan.PageBytes(), 32 * (584 + 68));
  EXPECT_EQ(plan.rings[0].PositionsToResume(130), 15);
  EXPECT_EQ(plan.rings[2].PositionsToResume(130), 4 + 2);

  options.use_drafter = false;
  EXPECT_EQ(Plan(options).layers.size(), 2);
  EXPECT_EQ(Plan(options).step_weight_bytes, plan.step_weight_bytes);
  options.num_layers = 4;
  EXPECT_TRUE(FailsWith("the model has 3", [&] { Plan(options); }));

  options = Options("llama");
  options.kv_cache_dtype = KvCacheDtype::kFp8E4m3;
  EXPECT_TRUE(FailsWith("no fp8_e4m3 cache", [&] { Plan(options); }));
}

TEST_F(TinyModel, TiedEmbeddingsAreHeldOnceAndStillRead) {
  const ModelPlan untied = Plan(Options("llama"));
  const ModelPlan tied = Plan(Options("llama", R"({"tie_word_embeddings": true})"));
  EXPECT_EQ(untied.weight_bytes - tied.weight_bytes, 96 * 64 * 2);
  EXPECT_EQ(untied.step_weight_bytes, tied.step_weight_bytes);
}

// The bundled model with its tensors edited.
class EditedCheckpoint : public testing::Test {
 protected:
  EditedCheckpoint() {
    const std::filesystem::path source = "examples/toy-v4";
    std::filesystem::copy(source / "config.json", folder_.path());
    for (const auto& entry : std::filesystem::directory_iterator(source)) {
      if (entry.path().extension() != ".safetensors") continue;
      const std::vector<StoredTensor>& tensors = files_.emplace_back(entry.path()).tensors();
      tensors_.insert(tensors_.end(), tensors.begin(), tensors.end());
    }
  }

  StoredTensor& Find(std::string_view name) {
    return *std::ranges::find(tensors_, name, &StoredTensor::name);
  }
  void Erase(std::string_view prefix) {
    std::erase_if(tensors_, [&](const StoredTensor& t) { return t.name.starts_with(prefix); });
  }
  std::unique_ptr<Model> Open(int num_layers = 0) {
    WriteSafetensors(folder_.path() / "model.safetensors", tensors_);
    return std::make_unique<Model>(*backend_,
                                   ModelOptions{.path = folder_.path(), .num_layers = num_layers});
  }

  std::vector<StoredTensor> tensors_;

 private:
  TempFolder folder_;
  std::vector<SafetensorsFile> files_;
  std::unique_ptr<Backend> backend_ = OpenReference();
};

TEST_F(EditedCheckpoint, AMissingTensorIsNamedUnlessItsLayerIsLeftOut) {
  Erase("layers.2.ffn.experts.7.w2.");
  EXPECT_TRUE(
      FailsWith("layers.2.ffn.experts.7.w2.weight: this tensor is missing", [&] { Open(); }));
  EXPECT_EQ(Open(2)->config().num_hidden_layers, 2);
}

TEST_F(EditedCheckpoint, AMisshapenTensorIsNamed) {
  Find("layers.1.attn.compressor.ape").shape = {1024, 4};
  EXPECT_TRUE(FailsWith("layers.1.attn.compressor.ape: expected shape [4, 1024]", [&] { Open(); }));
}

TEST_F(EditedCheckpoint, AnUnusedTensorIsNamed) {
  StoredTensor extra = Find("norm.weight");
  extra.name = "layers.1.attn.wq_a.bias";
  tensors_.push_back(extra);
  EXPECT_TRUE(FailsWith("layers.1.attn.wq_a.bias", [&] { Open(); }));
}

TEST_F(EditedCheckpoint, AHashTableThatNamesNoExpertIsRefused) {
  StoredTensor& table = Find("layers.0.ffn.gate.tid2eid");
  std::vector<int64_t> ids(table.num_elements());
  ids.back() = 12;
  table.bytes = std::as_bytes(std::span(ids));
  EXPECT_TRUE(FailsWith("tid2eid", [&] { Open()->Load(); }));
}

TEST_F(EditedCheckpoint, AnAnnouncedDrafterMayBeAbsent) {
  EXPECT_EQ(Open()->plan().drafter.kind, DrafterKind::kMtp);
  Erase("mtp.");
  EXPECT_EQ(Open()->plan().drafter.kind, DrafterKind::kNone);
}

TEST_F(EditedCheckpoint, ProgressRisesToThePlannedBytes) {
  const std::unique_ptr<Model> model = Open();
  std::vector<int64_t> reports;
  model->Load(
      [&](int64_t loaded_bytes, int64_t /*total_bytes*/) { reports.push_back(loaded_bytes); });
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.back(), model->plan().weight_bytes);
}

}  // namespace
}  // namespace hadal
