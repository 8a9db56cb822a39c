// How the block formats lie in memory, on every back end and tier.
//
// A unit is 128 columns of 16 rows: four sub-blocks (checkpoint/blocks/sub_block.h) of each. Every
// field is an array over the rows, so that a vector load takes it for many rows at once. In order:
//   words   [word, sub-block, row]
//   side    cut into fields of 16, 8, 4 and 2 bits, the lowest bits first. The first two are
//           [sub-block, row]; in the others a row's four sub-blocks share a number
//   head    [sub-block, row] in formats of 32 columns, else [row]. A tensor's scale is there once
// A block of 256 columns is two units, and each has its head. That costs at most 5% of the size.
#pragma once

#include "checkpoint/blocks/stored.h"

namespace hadal {
struct StoredMatrix;
}

namespace hadal::blocks {

inline constexpr int kUnitRows = 16;
inline constexpr int kUnitSubBlocks = 4;
inline constexpr int kUnitCols = kUnitSubBlocks * kSubBlockCols;
inline constexpr int kUnitFields = kUnitSubBlocks * kUnitRows;

struct UnitLayout {
  int side_offset;
  int head_offset;
  int heads;  // Of a row.
  int bytes;  // A multiple of 16.
};

HADAL_HOST_DEVICE constexpr UnitLayout LayoutOf(WeightFormat format) {
  const BlockType type = TypeOf(format);
  const int side_offset = type.words * 4 * kUnitFields;
  const int head_offset = side_offset + type.side_bits * kUnitFields / 8;
  if (type.head == Head::kTensor) return {side_offset, head_offset, 0, head_offset + 16};
  const int heads = type.block_cols == kSubBlockCols ? kUnitSubBlocks : 1;
  return {side_offset, head_offset, heads, head_offset + heads * kUnitRows * type.head_bytes()};
}

inline constexpr int kLargestUnitBytes = LayoutOf(WeightFormat::kQ8Zero).bytes;

// Calls visit(width, lowest bit, offset in the unit) for each field of `side`.
template <WeightFormat kFormat, int kWidth = 16, int kDone = 0, typename Visitor>
HADAL_HOST_DEVICE HADAL_INLINE void ForEachSideField(const Visitor& visit) {
  constexpr int kHere = TypeOf(kFormat).side_bits & kWidth;
  constexpr int kOffset = LayoutOf(kFormat).side_offset + kDone * kUnitFields / 8;
  if constexpr (kHere > 0) visit(std::integral_constant<int, kWidth>(), kDone, kOffset);
  if constexpr (kWidth > 2) ForEachSideField<kFormat, kWidth / 2, kDone + kHere>(visit);
}

// Here Lanes also has Load<bytes>(address), which widens a number of that size for each lane.
template <WeightFormat kFormat, typename Lanes, typename Word = typename Lanes::Word>
HADAL_HOST_DEVICE HADAL_INLINE Word LoadHead(const Lanes& lanes, const std::byte* unit, int row,
                                             int index) {
  constexpr UnitLayout kLayout = LayoutOf(kFormat);
  constexpr int kBytes = TypeOf(kFormat).head_bytes();
  const std::byte* heads = unit + kLayout.head_offset;
  if constexpr (kLayout.heads == 0) {
    return Word{} + *reinterpret_cast<const uint32_t*>(heads);
  } else {
    return lanes.template Load<kBytes>(heads + ((kLayout.heads > 1 ? index * kUnitRows : 0) + row) *
                                                   kBytes);
  }
}

template <WeightFormat kFormat, typename Lanes, typename Word = typename Lanes::Word>
HADAL_HOST_DEVICE HADAL_INLINE SubBlock<Word> LoadSubBlock(const Lanes& lanes,
                                                           const std::byte* unit, int row,
                                                           int index) {
  const int field = index * kUnitRows + row;
  SubBlock<Word> sub = {.head = LoadHead<kFormat>(lanes, unit, row, index)};
  constexpr int kWords = TypeOf(kFormat).words;
  const std::byte* words = unit + field * 4;
  HADAL_UNROLL
  for (int i = 0; i < kWords; ++i) {
    sub.words[i] = lanes.template Load<4>(words + i * kUnitFields * 4);
  }
  ForEachSideField<kFormat>([&](auto width, int bit, int offset) {
    constexpr int kWidth = decltype(width)::value;
    if constexpr (kWidth >= 8) {
      sub.side |= lanes.template Load<kWidth / 8>(unit + offset + field * kWidth / 8) << bit;
    } else {
      const Word all = lanes.template Load<kWidth / 2>(unit + offset + row * kWidth / 2);
      sub.side |= (all >> index * kWidth & ((1U << kWidth) - 1)) << bit;
    }
  });
  return sub;
}

template <int kBytes>
using Field =
    std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;

template <int kBytes>
HADAL_HOST_DEVICE HADAL_INLINE void StoreField(std::byte* fields, int index, uint32_t value) {
  reinterpret_cast<Field<kBytes>*>(fields)[index] = static_cast<Field<kBytes>>(value);
}

// Writes a row of a unit from the stored sub-blocks [first, end). Any that it lacks become zeros.
template <WeightFormat kFormat>
HADAL_HOST_DEVICE HADAL_INLINE void PackUnitRow(const StoredRow& stored, int first, int end,
                                                std::byte* unit, int row) {
  constexpr UnitLayout kLayout = LayoutOf(kFormat);
  constexpr BlockType kType = TypeOf(kFormat);
  uint32_t sides[kUnitSubBlocks];
  for (int index = 0; index < kUnitSubBlocks; ++index) {
    SubBlock<uint32_t> sub = {};
    if (first + index < end) sub = ReadSubBlock<kFormat>(stored, first + index);
    const int field = index * kUnitRows + row;
    HADAL_UNROLL
    for (int i = 0; i < kType.words; ++i)
      StoreField<4>(unit, i * kUnitFields + field, sub.words[i]);
    sides[index] = sub.side;
    if (kLayout.heads == 0 ? field == 0 : field < kLayout.heads * kUnitRows) {
      StoreField<kType.head_bytes()>(unit + kLayout.head_offset, field, sub.head);
    }
  }
  ForEachSideField<kFormat>([&](auto width, int bit, int offset) {
    constexpr int kWidth = decltype(width)::value;
    uint32_t all = 0;
    HADAL_UNROLL
    for (int index = 0; index < kUnitSubBlocks; ++index) {
      const uint32_t value = sides[index] >> bit & ((1U << kWidth) - 1);
      if constexpr (kWidth >= 8) {
        StoreField<kWidth / 8>(unit + offset, index * kUnitRows + row, value);
      } else {
        all |= value << index * kWidth;
      }
    }
    if constexpr (kWidth < 8) StoreField<kWidth / 2>(unit + offset, row, all);
  });
}

// What makes units of random weights: every word is random, but for those from `head_offset` on.
struct RandomUnits {
  static RandomUnits Of(WeightFormat format, float deviation);

  HADAL_HOST_DEVICE uint32_t WordAt(int offset, uint32_t bits) const {
    if (offset >= head_offset) return heads;
    // E4M3's two codes that are no number become their neighbours.
    const uint32_t no_numbers = ((bits & 0x7f7f7f7fU) + 0x01010101U) >> 7 & 0x01010101U;
    return offset >= e4m3_offset ? bits ^ no_numbers : bits;
  }

  int e4m3_offset;  // Where NVFP4's scales start. In other formats it is `head_offset`.
  int head_offset;
  uint32_t heads;
};

// Packs the rows of `stored` from `first_row` on, up to kUnitRows of them, into adjacent units.
void PackStrip(const StoredMatrix& stored, int64_t first_row, std::byte* units);

// The values of one row of adjacent units.
void DecodeStripRow(WeightFormat format, const std::byte* units, int row, int cols, float* out);

}  // namespace hadal::blocks
