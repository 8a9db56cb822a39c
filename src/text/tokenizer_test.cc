#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/shared_data.h"
#include "base/testing/temp_folder.h"
#include "text/bpe/splitter.h"
#include "text/detokenizer.h"
#include "text/testing/vocabularies.h"

namespace hadal {
namespace {

using nlohmann::json;
using Strings = std::vector<std::string>;
using Tokens = std::vector<int32_t>;

Tokenizer Make(const json& file, const json& config = json::object()) { return {file, config}; }

Strings Pieces(const Tokenizer& tokenizer, std::string_view text) {
  Strings pieces;
  for (const int32_t token : tokenizer.Encode(text)) {
    pieces.emplace_back(tokenizer.TokenBytes(token));
  }
  return pieces;
}

Strings Split(const Strings& patterns, std::string_view text) {
  Strings pieces;
  Splitter(patterns).Split(text, [&](std::string_view piece) { pieces.emplace_back(piece); });
  return pieces;
}

// BPE as it is defined: keep merging the leftmost pair of the lowest rank.
Strings MergeByDefinition(const MergeList& merges, std::string_view text) {
  Strings parts;
  for (const char byte : text) parts.emplace_back(1, byte);
  for (auto merge = merges.begin(); merge != merges.end();) {
    const auto left = std::ranges::adjacent_find(parts, [&](const auto& a, const auto& b) {
      return a == merge->first && b == merge->second;
    });
    if (left == parts.end()) {
      ++merge;
      continue;
    }
    *left += left[1];
    parts.erase(left + 1);
    merge = merges.begin();
  }
  return parts;
}

TEST(Tokenizer, ShortAndLongPiecesMergeByDefinitionForAnyOrderOfRanks) {
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    Strings known = {"a", "b", "c"};
    MergeList merges;
    while (merges.size() < 16) {
      const std::pair merge(known[random() % known.size()], known[random() % known.size()]);
      if (std::ranges::count(merges, merge) > 0) continue;
      merges.push_back(merge);
      known.push_back(merge.first + merge.second);
    }
    if (round % 2 == 1) std::ranges::shuffle(merges, random);
    const Tokenizer tokenizer = Make(TokenizerFile(merges));
    for (const size_t size : {1, 2, 17, 128, 129, 300}) {
      std::string text;
      while (text.size() < size) text += known[random() % known.size()];
      text.resize(size);
      ASSERT_EQ(Pieces(tokenizer, text), MergeByDefinition(merges, text)) << text;
    }
  }
}

TEST(Tokenizer, MergesMayBeStringsOrPairs) {
  json file = TokenizerFile({{" ", "a"}, {" a", "b"}});
  EXPECT_EQ(Pieces(Make(file), " ab a"), (Strings{" ab", " a"}));
  file["model"]["merges"] = json::array({"Ġ a", "Ġa b"});
  EXPECT_EQ(Pieces(Make(file), " ab a"), (Strings{" ab", " a"}));
}

TEST(Tokenizer, IgnoreMergesTakesAWholePieceThatMergingCannotReach) {
  json file = TokenizerFile({{"a", "b"}});
  file["model"]["vocab"]["abc"] = 257;
  EXPECT_EQ(Pieces(Make(file), "abc"), (Strings{"ab", "c"}));
  file["model"]["ignore_merges"] = true;
  EXPECT_EQ(Pieces(Make(file), "abc"), (Strings{"abc"}));
}

TEST(Tokenizer, NfcOrdersAndComposesMarks) {
  json file = TokenizerFile();
  file["normalizer"] = {{"type", "NFC"}};
  const Tokenizer tokenizer = Make(file);
  EXPECT_EQ(tokenizer.Decode(tokenizer.Encode("e\u0301 s\u0307\u0323 \u1100\u1161 \u0958")),
            "\u00E9 \u1E69 \uAC00 \u0915\u093C");
}

TEST(Tokenizer, DigitsAndByteLevelStepsSplitAsInSmolLm) {
  json file = TokenizerFile({{"1", "2"}, {"a", " "}, {" ", "b"}});
  file["pre_tokenizer"] = json::parse(R"({"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "use_regex": true}]})");
  EXPECT_EQ(Pieces(Make(file), "a b12"), (Strings{"a", " b", "1", "2"}));
}

TEST(Splitter, EachPatternSeesOnePieceAndGapsSurvive) {
  EXPECT_EQ(Split({R"(\p{N}{1,3})", R"(\s+(?!\S))"}, "a  1234  b"),
            (Strings{"a", "  ", "123", "4", " ", " b"}));
  EXPECT_EQ(Split({"x*"}, "axb"), (Strings{"a", "x", "b"}));
}

TEST(Splitter, WhiteSpaceIsUnicodes) {
  EXPECT_EQ(Split({R"(\s)"}, "a\u180Eb\u3000c"), (Strings{"a\u180Eb", "\u3000", "c"}));
  EXPECT_EQ(Split({R"([^\s]+)"}, "a\u180E\u00A0c"), (Strings{"a\u180E", "\u00A0", "c"}));
}

TEST(Tokenizer, AddedTokensMatchLeftmostThenLongest) {
  const Tokenizer tokenizer = Make(TokenizerFile({}, {"<a", "<ab>", "b>c"}));
  EXPECT_EQ(Pieces(tokenizer, "<ab>c<ab"), (Strings{"<ab>", "c", "<a", "b"}));
  EXPECT_EQ(tokenizer.FindAddedToken("<a"), 256);
  EXPECT_EQ(tokenizer.FindAddedToken("<ab"), std::nullopt);
}

TEST(Tokenizer, PlainTextGetsNoControlTokenButKeepsAddedLetters) {
  const Tokenizer tokenizer = Make(TokenizerFile({}, {"<a>", "ü"}));
  Tokens tokens;
  tokenizer.AppendPlain("<a>ü", tokens);
  EXPECT_EQ(tokens, (Tokens{'<', 'a', '>', 257}));
  EXPECT_EQ(tokenizer.Decode(tokens), "<a>ü");
}

TEST(Tokenizer, RawTextGetsOneBosIfTheCheckpointAsksForIt) {
  json file = TokenizerFile({}, {"<s>"});
  const json config = {{"bos_token", {{"content", "<s>"}}}, {"add_bos_token", true}};
  EXPECT_EQ(Make(file, config).EncodeWithBos("a"), (Tokens{256, 'a'}));
  EXPECT_EQ(Make(file, config).EncodeWithBos("<s>a"), (Tokens{256, 'a'}));
  EXPECT_EQ(Make(file, {{"bos_token", "<s>"}}).EncodeWithBos("a"), (Tokens{'a'}));
  file["post_processor"] =
      json::parse(R"({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]})");
  EXPECT_EQ(Make(file).EncodeWithBos("a"), (Tokens{256, 'a'}));
}

TEST(Tokenizer, EndTokensComeFromEveryConfig) {
  const TempFolder folder;
  EXPECT_TRUE(FailsWith("tokenizer.json", [&] { Tokenizer::Load(folder.path()); }));
  WriteFile(folder.path() / "tokenizer.json", TokenizerFile({}, {"</s>"}).dump());
  WriteFile(folder.path() / "tokenizer_config.json", R"({"eos_token": "</s>", "bos_token": null})");
  WriteFile(folder.path() / "config.json", R"({"eos_token_id": 3})");
  WriteFile(folder.path() / "generation_config.json", R"({"eos_token_id": [256, 4.0]})");
  EXPECT_TRUE(std::ranges::equal(Tokenizer::Load(folder.path()).end_tokens(), Tokens{256, 3, 4}));
}

TEST(Tokenizer, OtherKindsAndBrokenFilesAreRefusedByName) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"normalizer": {"type": "NFKC"}})", "NFKC"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"pre_tokenizer": null})", "without a ByteLevel"},
      {R"({"added_tokens": [{"id": 1, "content": "x", "lstrip": true}]})", "lstrip"},
      {R"({"model": {"merges": ["a b"]}})", "\"ab\", which is not in the vocab"},
      {R"({"model": {"merges": [7]}})", "not a pair"},
      {R"({"model": {"vocab": {"ab": 99999999999}}})", "99999999999"},
      {R"({"model": {"vocab": []}})", "malformed"},
  };
  for (const auto& [patch, message] : cases) {
    json file = TokenizerFile();
    file.merge_patch(json::parse(patch));
    EXPECT_TRUE(FailsWith(message, [&file] { Make(file); }));
  }
  EXPECT_TRUE(FailsWith("cannot compile", [] { Split({"(a"}, "a"); }));
}

TEST(Tokenizer, AnyBytesSurviveEncodingAndDecodeToValidText) {
  json file = TokenizerFile({{"\xE4", "\xBD"}});
  file["pre_tokenizer"]["use_regex"] = true;
  const Tokenizer tokenizer = Make(file);
  const Strings fragments = {"a",    " ",    "你",   "🦩",       "\xE4", "\xBD",
                             "\xFF", "\xC0", "\xF0", "\xED\xA0", {'\0'}};
  std::mt19937 random(2);
  for (int round = 0; round < 500; ++round) {
    std::string text;
    for (int i = 0; i < 10; ++i) text += fragments[random() % fragments.size()];
    std::string bytes;
    Detokenizer detokenizer(tokenizer);
    for (const int32_t token : tokenizer.Encode(text)) {
      bytes += tokenizer.TokenBytes(token);
      const std::string piece = detokenizer.Push(token);
      ASSERT_NO_THROW(json(piece).dump());  // It checks UTF-8 independently of our code.
    }
    ASSERT_EQ(bytes, text);
  }
}

TEST(Detokenizer, HoldsBackAnUnfinishedCharacter) {
  Detokenizer detokenizer(ByteTokenizer());
  for (const int32_t byte : {0xF0, 0x9F, 0xA6}) EXPECT_EQ(detokenizer.Push(byte), "");
  EXPECT_EQ(detokenizer.Push(0xA9), "🦩");
  EXPECT_EQ(detokenizer.Push(0xE4), "");
  EXPECT_EQ(detokenizer.Push('a'), "\uFFFDa");
  EXPECT_EQ(detokenizer.Push(0xE4), "");
  EXPECT_EQ(detokenizer.Flush(), "\uFFFD");
}

TEST(Tokenizer, DecodingSkipsOnlySpecialTokensAndUnknownIds) {
  const Tokenizer& tokenizer = ByteTokenizer();
  Tokens tokens = tokenizer.Encode("<think>a<｜end▁of▁sentence｜>");
  tokens.insert(tokens.end(), {-1, tokenizer.size()});
  EXPECT_EQ(tokenizer.Decode(tokens), "<think>a<｜end▁of▁sentence｜>");
  EXPECT_EQ(tokenizer.Decode(tokens, SpecialTokens::kSkip), "<think>a");
}

using DeepSeekTokenizer = SharedDataTest;

TEST_F(DeepSeekTokenizer, MatchesHuggingFaceOnTheVectors) {
  for (const auto& row : ReadJsonLines(kSharedFolder / "data/chat/tokenizer/vectors_v3_v4.jsonl")) {
    const auto text = row["text"].get<std::string>();
    for (const std::string generation : {"v3", "v4"}) {
      const auto wanted = row[generation].get<Tokens>();
      EXPECT_EQ(RealTokenizer(generation).Encode(text), wanted) << generation << ": " << text;
      EXPECT_EQ(RealTokenizer(generation).Decode(wanted), text);
    }
  }
}

TEST_F(DeepSeekTokenizer, BosFollowsTheConfigAndNotTheClassName) {
  EXPECT_EQ(RealTokenizer("v3").EncodeWithBos("The capital of France is"),
            (Tokens{0, 671, 6102, 294, 8760, 344}));
  EXPECT_EQ(RealTokenizer("v4").EncodeWithBos("The capital of France is"),
            (Tokens{671, 6102, 294, 8760, 344}));
}

TEST_F(DeepSeekTokenizer, ThreadsShareItOnMegabyteRuns) {
  const Tokenizer& tokenizer = RealTokenizer("v4");
  std::vector<std::jthread> threads;
  for (const char c : {' ', '\n', 'a', '!'}) {
    threads.emplace_back([&tokenizer, c] {
      const std::string text = std::string(1 << 20, c) + "x";
      const Tokens tokens = tokenizer.Encode(text);
      EXPECT_LT(tokens.size(), text.size() / 2);
      EXPECT_TRUE(tokenizer.Decode(tokens) == text);
    });
  }
}

}  // namespace
}  // namespace hadal
