// Reads a SubBlock from the bytes of a file. In a block, j counts the sub-blocks.
#pragma once

#include <cstddef>
#include <cstring>

#include "checkpoint/blocks/sub_block.h"

namespace hadal::blocks {

// One row of a StoredMatrix.
struct StoredRow {
  const std::byte* values;
  const std::byte* scales;  // kNvfp4
  float tensor_scale;
};

// Little-endian numbers at any address.
struct Bytes {
  const std::byte* data;

  HADAL_HOST_DEVICE HADAL_INLINE uint32_t U8(int at) const {
    return static_cast<uint32_t>(data[at]);
  }
  HADAL_HOST_DEVICE HADAL_INLINE uint32_t U16(int at) const { return Load<uint16_t>(at); }
  HADAL_HOST_DEVICE HADAL_INLINE uint32_t U32(int at) const { return Load<uint32_t>(at); }
  template <typename Number>
  HADAL_HOST_DEVICE HADAL_INLINE Number Load(int at) const {
    Number number;
    memcpy(&number, data + at, sizeof(number));
    return number;
  }
  // Field `index` of those of `bits` bits from byte `at` on.
  HADAL_HOST_DEVICE HADAL_INLINE uint32_t Field(int at, int bits, int index) const {
    return U8(at + index * bits / 8) >> index * bits % 8 & ((1U << bits) - 1);
  }
  // The same field of four adjacent bytes.
  HADAL_HOST_DEVICE HADAL_INLINE uint32_t Fields(int at, int bits, int index) const {
    return U32(at) >> index * bits & ((1U << bits) - 1) * 0x01010101U;
  }
};

// The codes of columns 4i to 4i + 3, or the nibbles that a table turns into codes.
template <WeightFormat kFormat>
HADAL_HOST_DEVICE HADAL_INLINE uint32_t FourCodes(Bytes block, int j, int i) {
  using enum WeightFormat;
  const auto halves = [&](int at) { return block.Fields(at + i % 4 * 4, 4, i / 4); };
  const auto two = [&](int at) { return block.Fields(at + j / 4 * 32 + 4 * i, 2, j % 4); };
  const auto top = [&](int at) { return block.Fields(at + 4 * i, 1, j); };
  const auto four = [&](int at) { return block.Fields(at + j / 2 * 32 + 4 * i, 4, j % 2); };
  const auto fifth = [&](int at) { return SpreadToBytes(block.Field(at, 4, i)) << 4; };
  switch (kFormat) {
    case kQ8Zero:
      return block.U32(2 + 4 * i) ^ 0x80808080U;
    case kQ4Zero:
    case kIq4Nl:
      return halves(2);
    case kQ4One:
      return halves(4);
    case kQ5Zero:
      return halves(6) | fifth(2);
    case kQ5One:
      return halves(8) | fifth(4);
    case kQ2K:
      return two(16);
    case kQ3K:
      return two(32) | top(0) << 2;
    case kQ4K:
      return four(16);
    case kQ5K:
      return four(48) | top(16) << 4;
    case kQ6K:
      return block.Fields(j / 4 * 64 + j % 2 * 32 + 4 * i, 4, j / 2 % 2) | two(128) << 4;
    case kIq4Xs:
      return halves(8 + 16 * j);
    case kMxfp4Blocks:
      return halves(1);
    case kNvfp4Blocks:
      return block.Fields(4 + 16 * j + i / 4 * 8 + i % 2 * 4, 4, i / 2 % 2);
    default:
      const uint32_t pairs = block.U8(2 * i) | block.U8(2 * i + 1) << 16;
      return (pairs | pairs << 4) & 0x0f0f0f0fU;
  }
}

template <WeightFormat kFormat>
HADAL_HOST_DEVICE HADAL_INLINE void ReadPlanes(Bytes block, int j, uint32_t (&words)[8]) {
  constexpr int kWords = TypeOf(kFormat).words;
  constexpr int kLowBits = kWords >= 4 ? 4 : 2;
  HADAL_UNROLL
  for (int i = 0; i < 8; ++i) {
    const uint32_t codes = FourCodes<kFormat>(block, j, i);
    const uint32_t low = (codes & ((1U << kLowBits) - 1) * 0x01010101U) << i % 2 * 4;
    const uint32_t high = (codes >> kLowBits & 0x03030303U) << i % 2 * 4;
    const int word = i / 2;
    if constexpr (kWords == 8) words[i] = codes;
    if constexpr (kWords < 4) words[word / 2] |= low << word % 2 * 2;
    if constexpr (kWords >= 4 && kWords < 8) words[word] |= low;
    if constexpr (kWords == 3 || kWords == 5) words[kWords - 1] |= high << word;
    if constexpr (kWords == 6) words[4 + word / 2] |= high << word % 2 * 2;
  }
}

// A plane of one bit from 32 signs in the order of the columns. Two swaps transpose the four bytes
// with the four bits of each nibble.
HADAL_HOST_DEVICE HADAL_INLINE uint32_t SignPlane(uint32_t signs) {
  const uint32_t near = (signs ^ signs >> 7) & 0x00aa00aaU;
  signs ^= near | near << 7;
  const uint32_t far = (signs ^ signs >> 14) & 0x0000ccccU;
  return signs ^ (far | far << 14);
}

// What SignsOfEvenParity() takes, from four runs of 7 signs and, above them, four bits to keep.
HADAL_HOST_DEVICE HADAL_INLINE uint32_t EvenSignPlane(uint32_t stored) {
  uint32_t signs = 0;
  HADAL_UNROLL
  for (int i = 0; i < 4; ++i) signs |= (stored >> 7 * i & 127U) << 8 * i;
  uint32_t plane = SignPlane(signs) << 4 | stored >> 28;
  plane ^= plane << 4;
  plane ^= plane << 8;
  return plane ^ plane << 16;
}

// IQ1 and IQ2_S keep the high bits of index i in byte i % 2 of `side`, as its field i / 2.
HADAL_HOST_DEVICE HADAL_INLINE uint32_t PlaceHighBits(uint32_t bits, int width, int i) {
  return (bits & ((1U << width) - 1)) << (i % 2 * 8 + i / 2 * width);
}

template <WeightFormat kFormat>
HADAL_HOST_DEVICE HADAL_INLINE void ReadIndices(Bytes block, int j, SubBlock<uint32_t>& sub) {
  using enum WeightFormat;
  if constexpr (kFormat == kIq1S) {
    const uint32_t rest = block.U16(34 + 2 * j);
    sub.words[0] = block.U32(2 + 4 * j);
    sub.side = (rest >> 6 & 0xc0U) | (rest & 0xc000U);
    for (int i = 0; i < 4; ++i) sub.side |= PlaceHighBits(rest >> 3 * i, 3, i);
  } else if constexpr (kFormat == kIq1M) {
    sub.words[0] = block.U32(4 * j);
    sub.side = (block.U16(48 + j / 2 * 2) >> j % 2 * 6 & 63U) << 16;
    for (int i = 0; i < 4; ++i) {
      const uint32_t rest = block.Field(32 + 2 * j, 4, i);
      sub.side |= PlaceHighBits(rest, 3, i) | PlaceHighBits(rest >> 3, 1, i) << 6;
    }
  } else if constexpr (kFormat == kIq2Xxs) {
    sub.words[0] = block.U32(2 + 8 * j);
    sub.words[1] = EvenSignPlane(block.U32(6 + 8 * j));
  } else if constexpr (kFormat == kIq2Xs) {
    uint32_t signs = 0;
    for (int i = 0; i < 4; ++i) {
      const uint32_t both = block.U16(2 + 8 * j + 2 * i);
      sub.words[0] |= (both & 255U) << 8 * i;
      signs |= both >> 9 << 7 * i | (both >> 8 & 1U) << (28 + i);
    }
    sub.words[1] = EvenSignPlane(signs);
    sub.side = block.U8(66 + j);
  } else if constexpr (kFormat == kIq2S) {
    sub.words[0] = block.U32(2 + 4 * j);
    sub.words[1] = SignPlane(block.U32(34 + 4 * j));
    sub.side = block.Field(74 + j, 4, 0) << 4 | block.Field(74 + j, 4, 1) << 12;
    for (int i = 0; i < 4; ++i) sub.side |= PlaceHighBits(block.Field(66 + j, 2, i), 2, i);
  } else {
    sub.words[0] = block.U32(2 + 8 * j);
    sub.words[1] = block.U32(6 + 8 * j);
    if constexpr (kFormat == kIq3Xxs) {
      sub.words[2] = EvenSignPlane(block.U32(66 + 4 * j));
    } else {
      static_assert(kFormat == kIq3S);
      sub.words[2] = SignPlane(block.U32(74 + 4 * j));
      sub.side = block.U8(66 + j) | block.Field(106, 4, j) << 8;
    }
  }
}

// Of the formats without a codebook.
template <WeightFormat kFormat>
HADAL_HOST_DEVICE HADAL_INLINE uint32_t ReadScales(Bytes block, int j) {
  using enum WeightFormat;
  const auto both = [](int bits, const auto& scale) { return scale(0) | scale(1) << bits; };
  switch (kFormat) {
    case kQ2K:
      return block.U16(2 * j);
    case kQ3K:
      return both(6, [&](int i) {
        const int g = 2 * j + i;
        return block.Field(96 + g % 8, 4, g / 8) | block.Field(104 + g % 4, 2, g / 4) << 4;
      });
    case kQ4K:
    case kQ5K:
      return both(6, [&](int i) {
        if (j < 4) return block.U8(4 + j + 4 * i) & 63U;
        return block.Field(8 + j, 4, i) | block.U8(j + 4 * i) >> 6 << 4;
      });
    case kQ6K:
      return block.U16(192 + 2 * j) ^ 0x8080U;
    case kIq4Xs:
      return block.Field(4, 4, j) | block.Field(2, 2, j) << 4;
    case kNvfp4Blocks:
      return both(8, [&](int i) { return block.U8(2 * j + i) == 0x7f ? 0 : block.U8(2 * j + i); });
    default:
      return 0;
  }
}

template <WeightFormat kFormat>
HADAL_HOST_DEVICE HADAL_INLINE uint32_t ReadHead(Bytes block, float tensor_scale) {
  constexpr BlockType kType = TypeOf(kFormat);
  uint32_t head = 0;
  if constexpr (kFormat == WeightFormat::kIq1M) {
    for (int i = 0; i < 4; ++i) head |= block.Field(kType.head_offset + 2 * i, 4, 3) << 4 * i;
  } else if constexpr (kType.head == Head::kTensor) {
    memcpy(&head, &tensor_scale, sizeof(head));
  } else if constexpr (kType.head == Head::kExponent) {
    head = block.U8(kType.head_offset);
  } else {
    head = kType.has_minimums() ? block.U32(kType.head_offset) : block.U16(kType.head_offset);
  }
  return head;
}

// Columns 32 * index and on.
template <WeightFormat kFormat>
HADAL_HOST_DEVICE HADAL_INLINE SubBlock<uint32_t> ReadSubBlock(const StoredRow& row, int index) {
  constexpr BlockType kType = TypeOf(kFormat);
  constexpr unsigned kSubBlocks = kType.block_cols / kSubBlockCols;
  const Bytes block = {row.values + index / kSubBlocks * kType.block_bytes};
  const int j = index % kSubBlocks;
  SubBlock<uint32_t> sub = {.head = ReadHead<kFormat>(block, row.tensor_scale)};
  if constexpr (kType.book != Book::kNone) {
    ReadIndices<kFormat>(block, j, sub);
  } else {
    ReadPlanes<kFormat>(block, j, sub.words);
    sub.side = kFormat == WeightFormat::kNvfp4 ? Bytes{row.scales}.U16(2 * index)
                                               : ReadScales<kFormat>(block, j);
  }
  return sub;
}

}  // namespace hadal::blocks
