// Tokenizers and trained texts from the keys of GGUF files.
#include <gtest/gtest.h>

#include <cstdlib>

#include "base/json.h"
#include "base/testing/errors.h"
#include "base/testing/shared_data.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/metadata.h"
#include "checkpoint/testing/write_gguf.h"
#include "text/fixed_texts.h"
#include "text/markers.h"
#include "text/testing/vocabularies.h"
#include "text/tokenizer.h"

namespace hadal {
namespace {

// A tokenizer.json as the converter writes it, with every added token of the one `added_type`.
GgufDraft GgufVocabulary(const nlohmann::json& file, int added_type) {
  GgufDraft draft = {{{"general.architecture", "llama"},
                      {"llama.block_count", 1},
                      {"llama.context_length", 8},
                      {"llama.embedding_length", 16},
                      {"llama.feed_forward_length", 16},
                      {"llama.attention.head_count", 1},
                      {"llama.attention.layer_norm_rms_epsilon", 1e-6},
                      {"tokenizer.ggml.model", "gpt2"},
                      {"tokenizer.ggml.pre", "deepseek-v3"}}};
  const auto add = [&](size_t id, const std::string& spelling, int type) {
    draft.keys["tokenizer.ggml.tokens"][id] = spelling;
    draft.keys["tokenizer.ggml.token_type"][id] = type;
    if (spelling == marker::kBos) draft.keys["tokenizer.ggml.bos_token_id"] = id;
    if (spelling == marker::kEos) draft.keys["tokenizer.ggml.eos_token_id"] = id;
  };
  for (const auto& [spelling, id] : file["model"]["vocab"].items()) add(id, spelling, 1);
  for (const auto& token : file["added_tokens"]) add(token["id"], token["content"], added_type);
  for (const auto& merge : file["model"]["merges"]) {
    draft.keys["tokenizer.ggml.merges"].push_back(
        merge.is_string() ? merge.get<std::string>()
                          : merge[0].get<std::string>() + " " + merge[1].get<std::string>());
  }
  return draft;
}

Tokenizer TokenizerOfDraft(const GgufDraft& draft) {
  const TempFolder folder;
  return Tokenizer::Load(draft.Write(folder.path() / "m.gguf"));
}

GgufDraft SmallVocabulary(int added_type) {
  return GgufVocabulary(TokenizerFile({{"1", "2"}, {"3", "4"}},
                                      {marker::kBos, marker::kEos, marker::kCallBegin, "<think>"}),
                        added_type);
}

TEST(GgufTokenizer, MarkersAreWholeAndVisibleWhateverTheirType) {
  for (const int type : {1, 3, 4}) {
    const Tokenizer tokenizer = TokenizerOfDraft(SmallVocabulary(type));
    const std::string text = fmt::format("{}1234{}", marker::kCallBegin, marker::kEos);
    const std::vector<int32_t> tokens = tokenizer.Encode(text);
    EXPECT_EQ(tokens, (std::vector{260, 256, 51, 52, 259})) << type;  // Digits go in threes.
    EXPECT_EQ(tokenizer.Decode(tokens, SpecialTokens::kSkip) + std::string(marker::kEos), text);
    EXPECT_EQ(tokenizer.FindAddedToken("<think>"), 261);
    EXPECT_EQ(tokenizer.end_tokens().front(), 259);
  }
}

TEST(GgufTokenizer, FollowsItsKeysOrRefusesThem) {
  GgufDraft draft = SmallVocabulary(3);
  EXPECT_TRUE(TokenizerOfDraft(draft).EncodeWithBos("").empty());
  draft.keys["tokenizer.ggml.add_bos_token"] = true;
  draft.keys["tokenizer.ggml.token_type"][261] = 5;
  draft.keys["tokenizer.ggml.pre"] = "qwen2";
  EXPECT_EQ(TokenizerOfDraft(draft).EncodeWithBos("12"), (std::vector{258, 49, 50}));
  EXPECT_EQ(TokenizerOfDraft(draft).TokenBytes(261), "");
  const auto refuses = [&](const std::string& key, const nlohmann::json& value) {
    GgufDraft changed = draft;
    changed.keys[key] = value;
    return FailsWith(key, [&] { TokenizerOfDraft(changed); });
  };
  EXPECT_TRUE(refuses("tokenizer.ggml.model", "llama"));
  EXPECT_TRUE(refuses("tokenizer.ggml.pre", "tekken"));
  EXPECT_TRUE(refuses("tokenizer.ggml.merges", nlohmann::json::array({"12"})));
  EXPECT_TRUE(refuses("tokenizer.ggml.token_type", {1, 1}));
  EXPECT_TRUE(refuses("tokenizer.ggml.eos_token_id", 262));
}

TEST(GgufTemplate, GivesTheToolAndEffortTexts) {
  const ModelMetadata none("no such folder");
  const std::string tools = R"({%- set tools_header = 'It\'s <' + dsml_token ~ ">:
" -%}{% set tools_footer = thinking_end_token + '\n' %})";
  const std::string beyond = R"({% set b = 'Reasoning Effort: Beyond maximum\n' %})";
  const std::string most = R"({{ "Reasoning Effort: Most" }})";
  FixedTexts texts = LoadFixedTexts(ChatFormat::kV4, none, tools + most + most);
  EXPECT_EQ(texts.tool_instructions, "It's <｜DSML｜>:\n{{TOOLS}}\n</think>\n");
  using Table = std::array<std::string, 3>;
  EXPECT_EQ(texts.effort, (Table{"", "", "Reasoning Effort: Most"}));
  texts = LoadFixedTexts(ChatFormat::kV4, none, beyond + most + "{% set tools_header = f() %}");
  EXPECT_EQ(texts.effort,
            (Table{"", "Reasoning Effort: Most", "Reasoning Effort: Beyond maximum\n"}));
  EXPECT_TRUE(texts.tool_source.starts_with("Hadal's own"));
}

class GgufOfDeepSeek : public SharedDataTest {
 protected:
  std::filesystem::path Unpacked(const std::string& name) const {
    std::filesystem::path path = folder_.path() / "unpacked";
    const std::string command =
        fmt::format("gzip -dc '{}.gz' > '{}'", (data / name).string(), path.string());
    HADAL_CHECK(std::system(command.c_str()) == 0);  // NOLINT(bugprone-command-processor)
    return path;
  }

  const std::filesystem::path data = kSharedFolder / "data/chat/tokenizer";

 private:
  TempFolder folder_;
};

TEST_F(GgufOfDeepSeek, V2sVocabularyMatchesItsVectors) {
  const Tokenizer tokenizer = Tokenizer::Load(Unpacked("v2/ggml-vocab-deepseek-llm.gguf"));
  for (const auto& row : ReadJsonLines(data / "v2/vectors.jsonl")) {
    EXPECT_EQ(tokenizer.Encode(row["text"].get<std::string>()),
              row["ids"].get<std::vector<int32_t>>())
        << row["text"];
  }
}

TEST_F(GgufOfDeepSeek, V4sVocabularyNeedsNoTypesOfTokens) {
  const Tokenizer tokenizer =
      TokenizerOfDraft(GgufVocabulary(ReadJsonFile(Unpacked("v4/tokenizer.json")), 1));
  for (const auto& row : ReadJsonLines(data / "vectors_v3_v4.jsonl")) {
    EXPECT_EQ(tokenizer.Encode(row["text"].get<std::string>()),
              row["v4"].get<std::vector<int32_t>>())
        << row["text"];
  }
  const Tokenizer& real = RealTokenizer("v4");
  for (int32_t id = 0; id < real.size(); ++id) {
    const std::string_view bytes = real.TokenBytes(id);
    ASSERT_EQ(tokenizer.TokenBytes(id), bytes);
    ASSERT_EQ(tokenizer.FindAddedToken(bytes), real.FindAddedToken(bytes)) << bytes;
  }
}

}  // namespace
}  // namespace hadal
