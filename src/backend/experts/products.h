// The CPU's products with weights in the GPU's layout (packed_layout.h). They are compiled once
// for each instruction set, and each runs on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "backend/blocks/products.h"
#include "backend/packed_layout.h"

namespace hadal::experts {

inline constexpr int kMaxStripTokens = 16;

// An input is prepared in groups of this many columns.
inline constexpr int kInputGroup = 8;

// One unit's columns of an input to E2M1 weights. Each group is rounded to 8 bits with a scale of
// its own, and takes one 32-bit lane of each array.
struct Int8Unit {
  static constexpr int kGroups = UnitCols(Element::kE2m1) / kInputGroup;
  // The columns in the order in which a word of weights is decoded.
  static constexpr int kColumns[2][4] = {{4, 0, 5, 1}, {2, 6, 3, 7}};
  // Byte multipliers want one side unsigned, so weights are doubled and have this added.
  static constexpr int kWeightOffset = 12;
  // Stored scales are too large, and no float holds the whole correction.
  static constexpr float kScaleFactor = 0x1p-64F;
  static constexpr float kSumFactor = 0x1p-39F;
  static_assert(kE2m1ScaleShift + 1 == 64 + 39);

  int8_t values[2][kGroups][4];
  int32_t offsets[kGroups];  // Cancel kWeightOffset.
  float scales[kGroups];
};

// Of one unit's columns of a prepared input.
constexpr int InputUnitBytes(Element element) {
  if (element == Element::kBlocks) return blocks::kUnitSubBlocks * sizeof(blocks::Input);
  return element == Element::kE2m1 ? sizeof(Int8Unit) : UnitCols(element) * sizeof(float);
}

// Puts `count` values into a prepared input, from column `first` on. Both are multiples of
// kInputGroup. The columns that pad the last unit must be given zeros. Not for kBlocks.
void PrepareInput(Element element, const float* values, int first, int count, std::byte* input);

inline constexpr int kTilesPerUnit = 4;

// One unit's columns of up to kMaxStripTokens inputs to E2M1 weights, as a matrix unit takes them.
struct alignas(64) TileUnit {
  uint32_t pairs[kTilesPerUnit][Int8Unit::kGroups][kMaxStripTokens];  // Of BF16.
};

// Like PrepareInput, for one token's BF16 values.
void PrepareTileInput(const uint16_t* values, int first, int count, int token, TileUnit* input);

// One strip times some inputs, without row scales. Not for kBlocks.
struct StripProduct {
  Element element;
  int num_units;
  const std::byte* units;
  const float* block_scales;  // For kE4m3.
  const std::byte* next;      // The strip that this thread reads next, if it is known.
  const std::byte* const* inputs;
  int num_tokens;  // At most kMaxStripTokens.
  float* sums;     // [num_tokens, kStripRows], in the matrix's order of rows
};

struct Products {
  std::string_view instruction_set;
  void (*multiply)(const StripProduct& product);
  // Null without a matrix unit. For kE2m1, with all tokens in one input of TileUnits.
  void (*multiply_tiles)(const StripProduct& product);
  // Reads as fast as it can. `bytes` is a multiple of 64.
  uint32_t (*checksum)(const std::byte* data, size_t bytes);
  const blocks::Products* block_products;
};

// Those that this processor can run, fastest first. There is always one.
std::vector<const Products*> SupportedProducts();

}  // namespace hadal::experts
