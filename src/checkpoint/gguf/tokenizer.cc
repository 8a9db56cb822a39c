#include "checkpoint/gguf/tokenizer.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "checkpoint/gguf/keys.h"

namespace hadal {
namespace {

using nlohmann::json;

constexpr std::string_view kGgufTokens = "tokenizer.ggml.tokens";

// The file only names its patterns. These are those of each model's tokenizer.json.
constexpr std::array<std::string_view, 3> kV3Splits = {
    R"(\p{N}{1,3})", R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)",
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)"};

constexpr std::array<std::string_view, 6> kV2Splits = {
    R"([\r\n])",
    R"(\s?[A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293})"
    R"(\x{295}-\x{2AF}\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A})"
    R"(\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556})"
    R"(\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF})"
    R"(\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D})"
    R"(\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-)"
    R"(\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC})"
    R"(\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC})"
    R"(\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128})"
    R"(\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E})"
    R"(\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3})"
    R"(\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E})"
    R"(\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A})"
    R"(\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-)"
    R"(\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+)",
    R"(\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+)",
    R"(\s+$)",
    R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)",
    R"(\p{N}+)"};

constexpr std::array<std::string_view, 1> kQwenSplits = {
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)"};

constexpr std::array<std::string_view, 1> kLlama3Splits = {
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"};

constexpr std::array<std::string_view, 1> kEachDigit = {R"(\p{N})"};

struct PreTokenizer {
  std::string_view name;
  std::span<const std::string_view> splits;
  bool splits_as_gpt2 = false;  // After its own patterns.
  bool nfc = false;
  bool is_llama3 = false;  // It takes whole tokens without merging, and starts with BOS.
};

constexpr std::array<PreTokenizer, 10> kPreTokenizers = {{
    {"deepseek-v3", kV3Splits},
    {"joyai-llm", kV3Splits},
    {"deepseek-llm", kV2Splits},
    {.name = "qwen2", .splits = kQwenSplits, .nfc = true},
    {.name = "deepseek-r1-qwen", .splits = kQwenSplits, .nfc = true},
    {.name = "llama-bpe", .splits = kLlama3Splits, .is_llama3 = true},
    {.name = "llama3", .splits = kLlama3Splits, .is_llama3 = true},
    {.name = "llama-v3", .splits = kLlama3Splits, .is_llama3 = true},
    {.name = "smollm", .splits = kEachDigit, .splits_as_gpt2 = true},
    {.name = "gpt-2", .splits_as_gpt2 = true},
}};

enum TokenType : int64_t { kNormalToken = 1, kControlToken = 3, kPaddingToken = 5 };

const PreTokenizer& PreTokenizerOf(const GgufKeys& keys) {
  constexpr std::string_view kModel = "tokenizer.ggml.model";
  if (const std::string model = keys.Text(kModel); model != "gpt2") {
    keys.Refuse(kModel,
                fmt::format("'{:.60}' is not supported; Hadal reads byte-level BPE (gpt2)", model));
  }
  constexpr std::string_view kPre = "tokenizer.ggml.pre";
  const std::string name = keys.Text(kPre);
  std::string known;
  for (const PreTokenizer& pre : kPreTokenizers) {
    if (pre.name == name) return pre;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", pre.name);
  }
  keys.Refuse(kPre, fmt::format("'{:.60}' is not supported; Hadal supports {}", name, known));
}

json StepsOf(const PreTokenizer& pre) {
  json steps = json::array();
  for (const std::string_view pattern : pre.splits) {
    steps.push_back(
        {{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", pattern}}}});
  }
  steps.push_back({{"type", "ByteLevel"}, {"use_regex", pre.splits_as_gpt2}});
  return {{"type", "Sequence"}, {"pretokenizers", std::move(steps)}};
}

// -1 if the file names none.
int64_t NamedToken(const GgufKeys& keys, std::string_view kind) {
  const std::string key = fmt::format("tokenizer.ggml.{}_token_id", kind);
  const int64_t id = keys.Integer(key, -1);
  // Some writers mark an absent one with the largest u32.
  if (id < 0 || id == UINT32_MAX) return -1;
  if (id >= keys.Count(kGgufTokens)) {
    keys.Reject(key, fmt::format("is {}, but there are {} tokens", id, keys.Count(kGgufTokens)));
  }
  return id;
}

// The converter makes a control token of every marker. DeepSeek's own files hide only these few
// from the text, and the parsers must see the rest.
bool IsHiddenControl(std::string_view spelling) {
  return !spelling.starts_with("<｜") || spelling.starts_with("<｜place▁holder▁no") ||
         spelling.ends_with("▁of▁sentence｜>") || spelling == "<｜▁pad▁｜>";
}

// The spellings that merges take or give.
std::unordered_set<std::string> MergedSpellings(const GgufKeys& keys, json& merges) {
  constexpr std::string_view kMerges = "tokenizer.ggml.merges";
  if (!keys.Has(kMerges)) keys.Reject(kMerges, "this key is missing");
  std::unordered_set<std::string> spellings;
  for (const std::string_view merge : keys.Texts(kMerges)) {
    const size_t space = merge.find(' ');
    if (space == std::string_view::npos) {
      keys.Reject(kMerges, fmt::format("merge {} is not a pair", merges.size()));
    }
    const std::string left(merge.substr(0, space));
    const std::string right(merge.substr(space + 1));
    spellings.insert({left, right, left + right});
    merges.push_back(merge);
  }
  return spellings;
}

bool IsOneCharacter(std::string_view spelling) {
  return std::ranges::count_if(spelling, [](char byte) { return (byte & 0xc0) != 0x80; }) == 1;
}

}  // namespace

bool HasGgufTokenizer(const GgufKeys& keys) {
  return keys.Count(kGgufTokens) > 0 && keys.Text("tokenizer.ggml.model") != "none";
}

json TokenizerOfGguf(const GgufKeys& keys) {
  const PreTokenizer& pre = PreTokenizerOf(keys);
  if (constexpr std::string_view kKey = "tokenizer.ggml.add_space_prefix"; keys.Flag(kKey, false)) {
    keys.Refuse(kKey, "true is not supported");
  }
  const std::vector<std::string_view> tokens = keys.Texts(kGgufTokens);
  constexpr std::string_view kTypes = "tokenizer.ggml.token_type";
  std::vector<int64_t> types = keys.Integers(kTypes);
  if (types.empty()) types.assign(tokens.size(), kNormalToken);
  if (types.size() != tokens.size()) {
    keys.Reject(kTypes, fmt::format("has {} items for {} tokens", types.size(), tokens.size()));
  }
  json merges = json::array();
  const std::unordered_set<std::string> merged = MergedSpellings(keys, merges);
  const int64_t bos = NamedToken(keys, "bos");
  const int64_t eos = NamedToken(keys, "eos");

  json vocabulary = json::object();
  json added = json::array();
  for (int64_t id = 0; id < std::ssize(tokens); ++id) {
    const std::string spelling(tokens[id]);
    const bool is_merged = merged.contains(spelling);
    // ds4 leaves markers among the normal tokens. In V3's vocabulary merges reach all the others.
    const bool is_stray =
        pre.splits.data() == kV3Splits.data() && !is_merged && !IsOneCharacter(spelling);
    const bool is_end = id == bos || id == eos;
    if (types[id] == kPaddingToken && !is_end && !is_merged) continue;
    const bool is_added = is_end || types[id] != kNormalToken || is_stray;
    if (!is_added || is_merged) vocabulary.emplace(spelling, id);
    if (!is_added) continue;
    const bool special = is_end || (types[id] == kControlToken && IsHiddenControl(spelling));
    added.push_back({{"id", id}, {"content", spelling}, {"special", special}});
  }
  json file = {{"pre_tokenizer", StepsOf(pre)}};
  if (pre.nfc) file["normalizer"] = {{"type", "NFC"}};
  file["added_tokens"] = std::move(added);
  file["model"]["ignore_merges"] = pre.is_llama3;
  file["model"]["vocab"] = std::move(vocabulary);
  file["model"]["merges"] = std::move(merges);
  return file;
}

json TokenizerConfigOfGguf(const GgufKeys& keys) {
  const bool adds_bos = keys.Flag("tokenizer.ggml.add_bos_token", PreTokenizerOf(keys).is_llama3);
  json config = {{"add_bos_token", adds_bos}};
  const std::vector<std::string_view> tokens = keys.Texts(kGgufTokens);
  for (const std::string_view kind : {"bos", "eos"}) {
    const int64_t id = NamedToken(keys, kind);
    if (id >= 0) config[fmt::format("{}_token", kind)] = tokens[id];
  }
  if (constexpr std::string_view kKey = "tokenizer.chat_template"; keys.Has(kKey)) {
    config["chat_template"] = keys.Text(kKey);
  }
  return config;
}

}  // namespace hadal
