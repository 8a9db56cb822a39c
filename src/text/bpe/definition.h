// A checkpoint's tokenizer files as checked, typed values.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace hadal {

class ModelMetadata;

struct AddedToken {
  int32_t id;
  std::string spelling;
  bool special;
};

struct Merge {
  int32_t left;
  int32_t right;
  int32_t merged;
};

struct TokenizerDefinition {
  std::vector<std::string> vocabulary;  // The bytes of each id; empty where no token has the id.
  std::vector<Merge> merges;            // By rank, lowest first.
  bool ignore_merges = false;           // A piece that is a whole token is not merged up to.
  std::vector<AddedToken> added_tokens;

  bool nfc = false;
  std::vector<std::string> split_patterns;  // Applied one after another.

  std::optional<int32_t> bos;
  std::optional<int32_t> eos;
  bool add_bos = false;
  std::vector<int32_t> end_tokens;
};

// Takes the contents of tokenizer.json and tokenizer_config.json. Throws kUnsupported, with its
// name, for any part that is not byte-level BPE, and kInvalidArgument for a malformed file.
TokenizerDefinition ParseTokenizerDefinition(const nlohmann::json& file,
                                             const nlohmann::json& config);

// Also adds the end tokens of config.json and generation_config.json.
TokenizerDefinition LoadTokenizerDefinition(const ModelMetadata& metadata);

// The character that stands for `byte` in a vocabulary: GPT-2's printable byte alphabet.
char32_t ByteToAlphabet(uint8_t byte);

}  // namespace hadal
