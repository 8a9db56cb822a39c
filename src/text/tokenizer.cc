#include "text/tokenizer.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "checkpoint/metadata.h"
#include "text/bpe/definition.h"
#include "text/bpe/merger.h"
#include "text/bpe/spelling_trie.h"
#include "text/bpe/splitter.h"
#include "text/detokenizer.h"
#include "text/utf8.h"

namespace hadal {
namespace {

// Most of DeepSeek's markers are not flagged special, and V2 has ordinary letters such as "ü"
// among its added tokens, so the flag alone does not tell control tokens from text.
bool IsControl(const AddedToken& token) {
  const std::string_view spelling = token.spelling;
  return token.special || spelling.starts_with('<') || spelling.starts_with('[') ||
         spelling.starts_with("｜");
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(TokenizerDefinition from)
      : definition(std::move(from)),
        splitter(definition.split_patterns),
        merger(definition.vocabulary, definition.merges) {
    definition.merges = {};
    bytes.assign(definition.vocabulary.begin(), definition.vocabulary.end());
    if (definition.ignore_merges) {
      for (int32_t id = 0; id < std::ssize(bytes); ++id) whole_tokens.emplace(bytes[id], id);
    }
    for (const AddedToken& token : definition.added_tokens) {
      if (token.id >= std::ssize(bytes)) bytes.resize(token.id + 1);
      bytes[token.id] = token.spelling;
      added.Insert(token.spelling, token.id);
      if (!IsControl(token)) added_text.Insert(token.spelling, token.id);
    }
    special.resize(bytes.size());
    for (const AddedToken& token : definition.added_tokens) special[token.id] = token.special;
  }

  void Append(std::string_view text, const SpellingTrie& trie, std::vector<int32_t>& tokens) const {
    while (const auto match = trie.Search(text)) {
      AppendBytes(text.substr(0, match->begin), tokens);
      tokens.push_back(match->token);
      text.remove_prefix(match->end);
    }
    AppendBytes(text, tokens);
  }

  // A byte that is not part of a character is a piece of its own, so nothing is lost.
  void AppendBytes(std::string_view text, std::vector<int32_t>& tokens) const {
    const Splitter::PieceSink append = [&](std::string_view piece) { AppendPiece(piece, tokens); };
    while (!text.empty()) {
      const std::string_view valid = text.substr(0, ValidUtf8Prefix(text));
      if (valid.empty()) {
        AppendPiece(text.substr(0, 1), tokens);
      } else if (definition.nfc) {
        splitter.Split(ToNfc(valid), append);
      } else {
        splitter.Split(valid, append);
      }
      text.remove_prefix(std::max<size_t>(valid.size(), 1));
    }
  }

  void AppendPiece(std::string_view piece, std::vector<int32_t>& tokens) const {
    if (const auto whole = whole_tokens.find(piece); whole != whole_tokens.end()) {
      tokens.push_back(whole->second);
    } else {
      merger.Append(piece, tokens);
    }
  }

  TokenizerDefinition definition;
  Splitter splitter;
  Merger merger;
  SpellingTrie added;
  SpellingTrie added_text;              // The added tokens that are not control tokens.
  std::vector<std::string_view> bytes;  // By id; views of `definition`.
  std::vector<bool> special;
  std::unordered_map<std::string_view, int32_t> whole_tokens;  // Empty without ignore_merges.
};

Tokenizer Tokenizer::Load(const std::filesystem::path& model) {
  return Tokenizer(LoadTokenizerDefinition(ModelMetadata(model)));
}

Tokenizer::Tokenizer(const nlohmann::json& definition, const nlohmann::json& config)
    : Tokenizer(ParseTokenizerDefinition(definition, config)) {}

Tokenizer::Tokenizer(TokenizerDefinition definition)
    : parts_(std::make_unique<Parts>(std::move(definition))) {}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::Encode(std::string_view text) const {
  std::vector<int32_t> tokens;
  parts_->Append(text, parts_->added, tokens);
  return tokens;
}

std::vector<int32_t> Tokenizer::EncodeWithBos(std::string_view text) const {
  std::vector<int32_t> tokens = Encode(text);
  if (parts_->definition.add_bos && (tokens.empty() || tokens.front() != bos_token())) {
    tokens.insert(tokens.begin(), *bos_token());
  }
  return tokens;
}

void Tokenizer::AppendPlain(std::string_view text, std::vector<int32_t>& tokens) const {
  parts_->Append(text, parts_->added_text, tokens);
}

std::string Tokenizer::Decode(std::span<const int32_t> tokens, SpecialTokens special) const {
  Detokenizer detokenizer(*this, special);
  std::string text;
  for (const int32_t token : tokens) text += detokenizer.Push(token);
  return text + detokenizer.Flush();
}

std::string_view Tokenizer::TokenBytes(int32_t token) const {
  return token >= 0 && token < size() ? parts_->bytes[token] : std::string_view();
}

bool Tokenizer::IsSpecial(int32_t token) const {
  return token >= 0 && token < size() && parts_->special[token];
}

std::optional<int32_t> Tokenizer::FindAddedToken(std::string_view spelling) const {
  const auto match = SearchAddedTokens(spelling);
  if (!match || match->end - match->begin != spelling.size()) return std::nullopt;
  return match->token;
}

std::optional<TokenMatch> Tokenizer::SearchAddedTokens(std::string_view text) const {
  return parts_->added.Search(text);
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(parts_->bytes.size()); }
std::optional<int32_t> Tokenizer::bos_token() const { return parts_->definition.bos; }
std::optional<int32_t> Tokenizer::eos_token() const { return parts_->definition.eos; }
std::span<const int32_t> Tokenizer::end_tokens() const { return parts_->definition.end_tokens; }

}  // namespace hadal
