// Block formats as plain floats, and random blocks. These are not for inner loops.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "base/numeric.h"
#include "checkpoint/blocks/stored.h"
#include "checkpoint/stored_matrix.h"

namespace hadal::blocks {

extern const Codebooks kCodebooks;

// The Lanes (sub_block.h) of plain code.
struct OneLane {
  using Word = uint32_t;
  using Float = float;

  static float ToFloat(uint32_t word) { return static_cast<float>(static_cast<int32_t>(word)); }
  static float FromBits(uint32_t word) { return std::bit_cast<float>(word); }
  static float Half(uint32_t word) { return F16ToFloat(word); }

  template <WeightFormat kFormat>
  static void Translate(uint32_t nibbles, uint32_t& first, uint32_t& second) {
    static constexpr auto kCodes = std::bit_cast<std::array<uint8_t, 16>>(TableOf(kFormat));
    first = second = 0;
    for (int shift = 0; shift < 32; shift += 8) {
      first |= uint32_t{kCodes[nibbles >> shift & 15]} << shift;
      second |= uint32_t{kCodes[nibbles >> (shift + 4) & 15]} << shift;
    }
  }

  template <Book kBook>
  static void LookUp(uint32_t low, uint32_t high, uint32_t (&entries)[4]) {
    constexpr int kStart = BookStart(kBook);
    for (int i = 0; i < 4; ++i) entries[i] = kCodebooks.entries[kStart + BookIndex(low, high, i)];
  }
};

// Writes kSubBlockCols values.
void DecodeValues(WeightFormat format, const SubBlock<uint32_t>& sub, float* out);

void DecodeStoredRow(WeightFormat format, const StoredRow& row, int64_t cols, float* out);

// The head with which random bits in the rest of a block give values of mean 0 and this deviation.
uint32_t HeadOfRandomBlocks(WeightFormat format, float deviation);

// A stored matrix of random blocks, whose deviations lie within a factor of `spread` around the one
// asked for.
class RandomBlocks {
 public:
  RandomBlocks(WeightFormat format, int64_t rows, int64_t cols, uint64_t seed, float deviation,
               float spread = 1);
  RandomBlocks(const RandomBlocks&) = delete;

  const StoredMatrix& matrix() const { return matrix_; }

 private:
  std::vector<std::byte> bytes_;
  StoredMatrix matrix_;
};

}  // namespace hadal::blocks
