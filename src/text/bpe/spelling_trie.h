// Finds the spellings of added tokens in text. Any thread may search once all are inserted.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer.h"

namespace hadal {

class SpellingTrie {
 public:
  // `spelling` is not empty.
  void Insert(std::string_view spelling, int32_t token);

  // The leftmost spelling in `text`, and the longest of those that start there.
  std::optional<TokenMatch> Search(std::string_view text) const;

 private:
  static int64_t Edge(int32_t node, uint8_t byte) { return int64_t{node} << 8 | byte; }

  std::bitset<256> first_bytes_;
  std::unordered_map<int64_t, int32_t> children_;
  std::vector<std::optional<int32_t>> tokens_{std::nullopt};  // By node; the root is 0.
};

}  // namespace hadal
