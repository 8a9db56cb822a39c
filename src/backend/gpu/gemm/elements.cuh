// Encoding, decoding and addressing of the weights in a unit (packed_layout.h).
#pragma once

#include "backend/gpu/core/device.cuh"
#include "backend/packed_layout.h"

namespace hadal::gpu {

// The eight values of `word` times 2^-126, as BF16 pairs.
__device__ inline void PlaceE2m1(uint32_t word, uint32_t* pairs) {
  constexpr uint32_t kPlaced = 0x81c081c0U;
  pairs[0] = word & kPlaced;
  pairs[1] = word << 3 & kPlaced;
  pairs[2] = word << 6 & kPlaced;
  pairs[3] = (word << 1 & 0x80008000U) | (word >> 5 & 0x01000100U) | (word >> 4 & 0x00c000c0U);
}

// The same times their scale, without kE2m1SumFactor.
__device__ inline void WidenE2m1(uint32_t word, uint32_t scale_byte, uint32_t* pairs) {
  PlaceE2m1(word, pairs);
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = MultiplyBf16(pairs[i], scale_byte * 0x00800080U);
}

__device__ inline uint32_t SplitF32(float value) {
  return PackBf16(value, value - __bfloat162float(__float2bfloat16(value)));
}

// Saturates, since activations are computed with BF16's range.
__device__ inline uint32_t PackF16(float low, float high) {
  constexpr float kLargest = 65504.0F;
  const __half2 pair = __floats2half2_rn(fminf(fmaxf(low, -kLargest), kLargest),
                                         fminf(fmaxf(high, -kLargest), kLargest));
  return reinterpret_cast<const uint32_t&>(pair);
}

// For every element but kE2m1 and kBlocks.
__device__ inline std::byte* ElementAddress(const PackedMatrix& matrix, int group, int row,
                                            int col) {
  const int unit_cols = UnitCols(matrix.element);
  const int byte = col % unit_cols * (kRowBytes / unit_cols);
  return matrix.Units(group, row / kStripRows) + col / unit_cols * matrix.unit_bytes +
         PieceOffset(StoredRow(row % kStripRows), byte / 16) + byte % 16;
}

// One scaled weight. Not for inner loops, nor for kBlocks.
__device__ inline float LoadWeight(const PackedMatrix& matrix, int group, int row, int col) {
  const int strip = row / kStripRows;
  if (matrix.element == Element::kE2m1) {
    constexpr int kCols = UnitCols(Element::kE2m1);
    const std::byte* unit = matrix.Units(group, strip) + col / kCols * UnitBytes(Element::kE2m1);
    const int index = StoredRow(row % kStripRows) * kCols + col % kCols;
    uint32_t pairs[4];
    WidenE2m1(reinterpret_cast<const uint32_t*>(unit)[index / 8],
              static_cast<uint32_t>(unit[kE2m1ScalesOffset + index / kMxfp4GroupSize]), pairs);
    // An index that varies would put the array in local memory.
    const float2 pair = UnpackBf16(index % 8 < 4 ? (index % 4 < 2 ? pairs[0] : pairs[1])
                                                 : (index % 4 < 2 ? pairs[2] : pairs[3]));
    return (index % 2 == 0 ? pair.x : pair.y) * kE2m1SumFactor;
  }
  const std::byte* address = ElementAddress(matrix, group, row, col);
  switch (matrix.element) {
    case Element::kBf16:
      return __bfloat162float(*reinterpret_cast<const Bf16*>(address));
    case Element::kF16:
      return __half2float(*reinterpret_cast<const __half*>(address));
    case Element::kSplitF32: {
      const float2 parts = UnpackBf16(*reinterpret_cast<const uint32_t*>(address));
      return parts.x + parts.y;
    }
    case Element::kE4m3:
      return UnpackE4m3(static_cast<uint32_t>(*address)).x *
             (matrix.row_scales ? matrix.RowScales(group)[row]
                                : matrix.BlockScales(group, strip)[col / kFp8BlockSize]);
    case Element::kE4m3Small: {
      const std::byte* unit = matrix.Units(group, strip) + col / kRowBytes * matrix.unit_bytes;
      return UnpackE4m3(static_cast<uint32_t>(*address)).x *
             reinterpret_cast<const float*>(
                 unit + kSmallScalesOffset)[col % kRowBytes / kFp8SmallBlockSize];
    }
    case Element::kE2m1:
    case Element::kBlocks:
      break;
  }
  __builtin_unreachable();
}

}  // namespace hadal::gpu
