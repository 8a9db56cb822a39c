// Byte-pair encoding of one piece: start from its bytes, and keep merging the leftmost pair of the
// lowest rank. Any thread may use a Merger.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/definition.h"

namespace hadal {

class Merger {
 public:
  Merger(std::span<const std::string> vocabulary, std::span<const Merge> merges);

  // A byte that the vocabulary lacks is left out, as Hugging Face's tokenizers do.
  void Append(std::string_view piece, std::vector<int32_t>& tokens) const;

 private:
  static constexpr int32_t kNoRank = std::numeric_limits<int32_t>::max();

  struct Slot {
    int32_t left = -1;
    int32_t right = -1;
    int32_t rank = kNoRank;
    int32_t merged = -1;
  };

  // The slot that holds the pair, or the empty one where it would go.
  size_t Find(int32_t left, int32_t right) const;
  const Slot& Pair(int32_t left, int32_t right) const { return pairs_[Find(left, right)]; }

  // Both merge in place and return the number of tokens left.
  size_t MergeShort(std::span<int32_t> tokens) const;
  size_t MergeLong(std::span<int32_t> tokens) const;

  std::array<int32_t, 256> byte_tokens_{};
  std::vector<Slot> pairs_;  // Open addressing; the size is a power of two.
};

}  // namespace hadal
