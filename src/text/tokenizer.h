// Byte-level BPE as a checkpoint's tokenizer.json describes it. A Tokenizer never changes once it
// is built, so any number of threads may share one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

// Whether decoding leaves out the tokens that tokenizer.json flags as special, such as EOS.
enum class SpecialTokens { kKeep, kSkip };

struct TokenizerDefinition;

// Where a token's spelling stands in a text, in bytes.
struct TokenMatch {
  size_t begin;
  size_t end;
  int32_t token;
};

class Tokenizer {
 public:
  // Reads tokenizer.json of a model as ModelMetadata takes it, with tokenizer_config.json,
  // config.json and generation_config.json where they exist. Throws kNotFound when there is no
  // tokenizer.json.
  static Tokenizer Load(const std::filesystem::path& model);

  // Takes the contents of tokenizer.json and tokenizer_config.json.
  Tokenizer(const nlohmann::json& definition, const nlohmann::json& config);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Spellings of added tokens become those tokens, and no BOS is added. Any bytes are accepted.
  std::vector<int32_t> Encode(std::string_view text) const;
  // For a raw completion: Encode, after exactly one BOS if the checkpoint asks for one.
  std::vector<int32_t> EncodeWithBos(std::string_view text) const;
  // Appends the tokens of `text`, in which the spellings of control tokens stay ordinary text.
  void AppendPlain(std::string_view text, std::vector<int32_t>& tokens) const;

  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string Decode(std::span<const int32_t> tokens,
                     SpecialTokens special = SpecialTokens::kKeep) const;

  // May be part of a character. Empty for an id that has no token: models pad their vocabularies.
  std::string_view TokenBytes(int32_t token) const;
  bool IsSpecial(int32_t token) const;
  std::optional<int32_t> FindAddedToken(std::string_view spelling) const;
  // The first added token that `text` spells.
  std::optional<TokenMatch> SearchAddedTokens(std::string_view text) const;

  // One more than the largest id.
  int32_t size() const;
  std::optional<int32_t> bos_token() const;
  std::optional<int32_t> eos_token() const;
  // Every token that ends a generation: EOS and the ids that the checkpoint's configs name.
  std::span<const int32_t> end_tokens() const;

 private:
  struct Parts;
  explicit Tokenizer(TokenizerDefinition definition);

  std::unique_ptr<Parts> parts_;
};

}  // namespace hadal
