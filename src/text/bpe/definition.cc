#include "text/bpe/definition.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string_view>
#include <unordered_map>

#include "base/error.h"
#include "checkpoint/metadata.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

using nlohmann::json;

// Ids index a table, so an absurd one must not be believed. The largest in use are near 2^18.
constexpr int64_t kMaxTokenId = (1 << 22) - 1;
constexpr int kAlphabetEnd = 0x144;

// The split that a ByteLevel step makes when `use_regex` is set.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Null if `object` has no such field.
const json& Field(const json& object, const char* name) {
  static const json null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

bool Flag(const json& object, const char* name, bool fallback = false) {
  const json& value = Field(object, name);
  return value.is_null() ? fallback : value.get<bool>();
}

const std::string& Text(const json& value) { return value.get_ref<const std::string&>(); }

[[noreturn]] void Unsupported(std::string_view what) {
  Fail(ErrorCode::kUnsupported, "tokenizer.json: {} is not supported; Hadal reads byte-level BPE",
       what);
}

int32_t TokenId(const json& value, std::string_view owner) {
  const double id = value.is_number() ? value.get<double>() : -1;  // Some tools write 1 as 1.0.
  if (id < 0 || id > kMaxTokenId || id != std::floor(id)) {
    Fail(ErrorCode::kInvalidArgument, "the token id of {} is {:.40}; expected 0 to {}", owner,
         value.dump(), kMaxTokenId);
  }
  return static_cast<int32_t>(id);
}

// The steps of one stage of the pipeline, with nested sequences flattened.
void CollectSteps(const json& stage, const char* list_name, std::vector<const json*>& steps) {
  if (stage.is_null()) return;
  if (stage.at("type") != "Sequence") {
    steps.push_back(&stage);
    return;
  }
  for (const json& step : stage.at(list_name)) CollectSteps(step, list_name, steps);
}

std::vector<const json*> Steps(const json& file, const char* stage, const char* list_name) {
  std::vector<const json*> steps;
  CollectSteps(Field(file, stage), list_name, steps);
  return steps;
}

std::string SplitPattern(const json& step) {
  if (step.at("behavior") != "Isolated" || Flag(step, "invert")) {
    Unsupported(fmt::format("a Split with behavior {}{}", Text(step.at("behavior")),
                            Flag(step, "invert") ? " and invert" : ""));
  }
  if (!step.at("pattern").contains("Regex")) Unsupported("a Split on a String");
  return Text(step.at("pattern").at("Regex"));
}

void ReadPipeline(const json& file, TokenizerDefinition& definition) {
  for (const json* step : Steps(file, "normalizer", "normalizers")) {
    if (step->at("type") != "NFC") Unsupported("the normalizer " + Text(step->at("type")));
    definition.nfc = true;
  }
  bool byte_level = false;
  for (const json* step : Steps(file, "pre_tokenizer", "pretokenizers")) {
    const std::string& type = Text(step->at("type"));
    if (byte_level) Unsupported(fmt::format("the pre-tokenizer {} after ByteLevel", type));
    if (type == "Split") {
      definition.split_patterns.push_back(SplitPattern(*step));
    } else if (type == "Digits") {
      definition.split_patterns.emplace_back(Flag(*step, "individual_digits") ? R"(\p{N})"
                                                                              : R"(\p{N}+)");
    } else if (type == "ByteLevel") {
      if (Flag(*step, "add_prefix_space")) Unsupported("add_prefix_space");
      if (Flag(*step, "use_regex", true)) definition.split_patterns.emplace_back(kGpt2Pattern);
      byte_level = true;
    } else {
      Unsupported("the pre-tokenizer " + type);
    }
  }
  if (!byte_level) Unsupported("BPE without a ByteLevel pre-tokenizer");
}

void CheckModelKind(const json& model) {
  const json& type = Field(model, "type");
  if (!type.is_null() && type != "BPE") Unsupported("the model " + Text(type));
  if (Flag(model, "byte_fallback")) Unsupported("byte_fallback (SentencePiece)");
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const json& value = Field(model, option);
    const bool off = value.is_null() || value == 0 || (value.is_string() && Text(value).empty());
    if (!off) Unsupported(option);
  }
}

// An entry that is not written in the byte alphabet stands for its own spelling.
std::string EntryBytes(const std::string& entry) {
  static const auto byte_of = [] {
    std::array<int16_t, kAlphabetEnd> table{};
    table.fill(-1);
    for (int16_t byte = 0; byte < 256; ++byte) table[ByteToAlphabet(byte)] = byte;
    return table;
  }();
  std::string bytes;
  for (size_t i = 0; i < entry.size(); ++i) {
    int character = static_cast<uint8_t>(entry[i]);
    if (character >= 0xE0) return entry;
    if (character >= 0x80) character = (character & 0x1F) << 6 | (entry[++i] & 0x3F);
    if (character >= kAlphabetEnd || byte_of[character] < 0) return entry;
    bytes += static_cast<char>(byte_of[character]);
  }
  return bytes;
}

// A merge is written either as "left right" or as ["left", "right"].
std::pair<std::string_view, std::string_view> MergeSides(const json& merge) {
  if (merge.is_array() && merge.size() == 2) return {Text(merge[0]), Text(merge[1])};
  const size_t space = merge.is_string() ? Text(merge).find(' ') : std::string::npos;
  if (space == std::string::npos) {
    Fail(ErrorCode::kInvalidArgument, "tokenizer.json: the merge {:.80} is not a pair",
         merge.dump());
  }
  const std::string_view both = Text(merge);
  return {both.substr(0, space), both.substr(space + 1)};
}

void ReadModel(const json& model, TokenizerDefinition& definition) {
  definition.ignore_merges = Flag(model, "ignore_merges");
  const auto& entries = model.at("vocab").get_ref<const json::object_t&>();
  std::unordered_map<std::string_view, int32_t> ids(2 * entries.size());
  for (const auto& [entry, value] : entries) {
    const int32_t id = TokenId(value, "an entry of tokenizer.json's vocab");
    if (id >= std::ssize(definition.vocabulary)) definition.vocabulary.resize(id + 1);
    definition.vocabulary[id] = EntryBytes(entry);
    ids.emplace(entry, id);
  }
  const auto id_of = [&](std::string_view entry) {
    const auto found = ids.find(entry);
    if (found == ids.end()) {
      Fail(ErrorCode::kInvalidArgument,
           "tokenizer.json: merge {} needs \"{:.80}\", which is not in the vocab",
           definition.merges.size(), entry);
    }
    return found->second;
  };
  std::string joined;
  for (const json& merge : model.at("merges")) {
    const auto [left, right] = MergeSides(merge);
    joined.assign(left).append(right);
    definition.merges.push_back({id_of(left), id_of(right), id_of(joined)});
  }
}

void ReadAddedTokens(const json& file, TokenizerDefinition& definition) {
  for (const json& token : Field(file, "added_tokens")) {
    const std::string& spelling = Text(token.at("content"));
    if (spelling.empty()) continue;
    for (const char* option : {"lstrip", "rstrip", "single_word"}) {
      if (Flag(token, option)) Unsupported(fmt::format("{} on the token {}", option, spelling));
    }
    definition.added_tokens.push_back(
        {.id = TokenId(token.at("id"), "tokenizer.json's " + spelling),
         .spelling = spelling,
         .special = Flag(token, "special")});
  }
}

std::optional<int32_t> FindAdded(const TokenizerDefinition& definition, const json& token) {
  const json& spelling = token.is_object() ? Field(token, "content") : token;
  if (!spelling.is_string()) return std::nullopt;
  for (const AddedToken& added : definition.added_tokens) {
    if (added.spelling == Text(spelling)) return added.id;
  }
  return std::nullopt;
}

void AddEndToken(std::optional<int32_t> token, TokenizerDefinition& definition) {
  if (token && std::ranges::count(definition.end_tokens, *token) == 0) {
    definition.end_tokens.push_back(*token);
  }
}

void ReadBosAndEos(const json& file, const json& config, TokenizerDefinition& definition) {
  // Llama 3 asks for BOS in the post-processor instead of the config.
  std::optional<int32_t> leading;
  for (const json* step : Steps(file, "post_processor", "processors")) {
    if (step->at("type") != "TemplateProcessing" || step->at("single").empty()) continue;
    leading = FindAdded(definition, Field(Field(step->at("single").at(0), "SpecialToken"), "id"));
  }
  definition.bos = FindAdded(definition, Field(config, "bos_token"));
  if (!definition.bos) definition.bos = leading;
  definition.add_bos = definition.bos && Flag(config, "add_bos_token", leading.has_value());

  definition.eos = FindAdded(definition, Field(config, "eos_token"));
  if (!definition.eos) definition.eos = FindAdded(definition, "<｜end▁of▁sentence｜>");
  AddEndToken(definition.eos, definition);
  AddEndToken(FindAdded(definition, "<|im_end|>"), definition);
}

}  // namespace

TokenizerDefinition ParseTokenizerDefinition(const json& file, const json& config) {
  TokenizerDefinition definition;
  try {
    CheckModelKind(file.at("model"));
    ReadPipeline(file, definition);
    ReadModel(file.at("model"), definition);
    ReadAddedTokens(file, definition);
    ReadBosAndEos(file, config, definition);
  } catch (const json::exception& error) {
    Fail(ErrorCode::kInvalidArgument, "tokenizer.json or tokenizer_config.json is malformed: {}",
         error.what());
  }
  return definition;
}

TokenizerDefinition LoadTokenizerDefinition(const ModelMetadata& metadata) {
  TokenizerDefinition definition = ParseTokenizerDefinition(
      metadata.Json(kTokenizerFile), metadata.JsonIfAny(kTokenizerConfigFile));
  for (const std::string_view name : {kConfigFile, kGenerationConfigFile}) {
    const json config = metadata.JsonIfAny(name);
    // Iterating covers all three forms: a list, one number and null.
    for (const json& id : Field(config, "eos_token_id")) {
      AddEndToken(TokenId(id, fmt::format("{}'s eos_token_id", name)), definition);
    }
  }
  return definition;
}

char32_t ByteToAlphabet(uint8_t byte) {
  // Printable Latin-1 stands for itself, and the other 68 bytes follow on from U+0100.
  if (byte <= 0x20) return 0x100 + byte;
  if (byte >= 0x7F && byte <= 0xA0) return 0x121 + (byte - 0x7F);
  return byte == 0xAD ? 0x143 : byte;
}

}  // namespace hadal
