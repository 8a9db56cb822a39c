#include "text/bpe/spelling_trie.h"

namespace hadal {

void SpellingTrie::Insert(std::string_view spelling, int32_t token) {
  first_bytes_.set(static_cast<uint8_t>(spelling.front()));
  int32_t node = 0;
  for (const char byte : spelling) {
    const auto [child, is_new] = children_.try_emplace(Edge(node, byte), tokens_.size());
    if (is_new) tokens_.emplace_back();
    node = child->second;
  }
  tokens_[node] = token;
}

std::optional<TokenMatch> SpellingTrie::Search(std::string_view text) const {
  for (size_t begin = 0; begin < text.size(); ++begin) {
    if (!first_bytes_[static_cast<uint8_t>(text[begin])]) continue;
    std::optional<TokenMatch> longest;
    int32_t node = 0;
    for (size_t i = begin; i < text.size(); ++i) {
      const auto child = children_.find(Edge(node, text[i]));
      if (child == children_.end()) break;
      node = child->second;
      if (tokens_[node]) longest = {.begin = begin, .end = i + 1, .token = *tokens_[node]};
    }
    if (longest) return longest;
  }
  return std::nullopt;
}

}  // namespace hadal
