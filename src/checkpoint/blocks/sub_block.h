// 32 columns of one row in a block format, and their decoding. The bits are the stored ones, moved
// to where a few shifts and masks reach them.
//
// The decoder is written once, over `Lanes`: one row in a GPU's thread or in plain code, or a row
// in each lane of a CPU's vector. That type has
//   Word, Float                   32 unsigned bits and a float, with their operators
//   ToFloat(word)                 of a signed integer
//   FromBits(word), Half(word)    the float with these bits, and the F16 with these 16
//   Translate<format>(nibbles, first, second)   the table's codes for the low and the high nibbles
//   LookUp<book>(low, high, entries)            four entries, by the index bytes of two words
//
// A word of nibbles is eight columns: the first four in the low nibbles of its bytes, and the
// others in the high ones. A plane of two bits serves two such words, in bits 0 and 1 of each
// nibble and in bits 2 and 3. A plane of one bit serves all four, word w in bit w of each nibble.
#pragma once

#include "checkpoint/block_formats.h"

namespace hadal::blocks {

// `words` has these, in this order:
//   Q8_0                    the codes, a byte each
//   Q2_K to Q6_K and kin    a plane of 2 or 4 bits, then one of any further bits
//   IQ1, IQ2, IQ3           the low bytes of the indices, then the signs as a plane of one bit
// `side` has the integer scales and the indices' high bits; DecodeScale and HighIndexBits say
// where.
template <typename Word>
struct SubBlock {
  Word words[8];
  Word side;
  Word head;
};

// Where the signs of eight values have even parity, they are stored as the differences of
// neighbouring bits. That frees the plane's first four bits for other use.
template <typename Word>
HADAL_HOST_DEVICE HADAL_INLINE Word SignsOfEvenParity(Word stored) {
  return stored ^ (stored >> 4 | stored << 28);
}

// Moves bit i of four to the lowest bit of byte i.
template <typename Word>
HADAL_HOST_DEVICE HADAL_INLINE Word SpreadToBytes(Word bits) {
  return (bits & 15U) * 0x00204081U & 0x01010101U;
}

// Word `index`'s bits of a plane of one bit, moved to bit `to` of each nibble.
template <typename Word>
HADAL_HOST_DEVICE HADAL_INLINE Word PlaneBit(Word plane, int index, int to) {
  return (index > to ? plane >> (index - to) : plane << (to - index)) & 0x11111111U << to;
}

template <typename Word>
HADAL_HOST_DEVICE HADAL_INLINE Word PlaneBits(const Word* plane, int index) {
  return plane[index / 2] >> index % 2 * 2 & 0x33333333U;
}

// Of the four indices in words[index], a byte for each.
template <WeightFormat kFormat, typename Word>
HADAL_HOST_DEVICE HADAL_INLINE Word HighIndexBits(const SubBlock<Word>& sub, int index) {
  using enum WeightFormat;
  if constexpr (kFormat == kIq1S || kFormat == kIq1M) {
    return ((sub.side & 0x0707U) | (sub.side & 0x3838U) << 13);
  } else if constexpr (kFormat == kIq2S) {
    return (sub.side | sub.side << 14) & 0x03030303U;
  } else if constexpr (kFormat == kIq2Xs) {
    return SpreadToBytes(sub.words[1]);
  } else if constexpr (kFormat == kIq3S) {
    return SpreadToBytes(sub.side >> 4 * index);
  } else {
    return Word{};
  }
}

// Index i of the four that LookUp is given.
template <typename Word>
HADAL_HOST_DEVICE HADAL_INLINE Word BookIndex(Word low, Word high, int i) {
  return (low >> 8 * i & 255U) | (high >> 8 * i & 255U) << 8;
}

template <WeightFormat kFormat, typename Lanes, typename Word>
HADAL_HOST_DEVICE HADAL_INLINE void LookUpNibbles(const Lanes& lanes, const SubBlock<Word>& sub,
                                                  Word (&nibbles)[4]) {
  using enum WeightFormat;
  constexpr Book kBook = TypeOf(kFormat).book;
  if constexpr (EntryValues(kBook) == 4) {
    const Word signs = kFormat == kIq3S ? sub.words[2] : SignsOfEvenParity(sub.words[2]);
    HADAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      Word entries[4];
      lanes.template LookUp<kBook>(sub.words[half], HighIndexBits<kFormat>(sub, half), entries);
      nibbles[2 * half] = entries[0] | entries[1] << 4 | PlaneBit(signs, 2 * half, 3);
      nibbles[2 * half + 1] = entries[2] | entries[3] << 4 | PlaneBit(signs, 2 * half + 1, 3);
    }
  } else {
    lanes.template LookUp<kBook>(sub.words[0], HighIndexBits<kFormat>(sub, 0), nibbles);
    HADAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBook == Book::kIq1) {
        const int bit = kFormat == kIq1S ? 15 : 6 + i / 2 + i % 2 * 8;
        nibbles[i] |= (Word{} - (sub.side >> bit & 1U)) & 0x44444444U;
      } else {
        nibbles[i] |=
            PlaneBit(kFormat == kIq2S ? sub.words[1] : SignsOfEvenParity(sub.words[1]), i, 2);
      }
    }
  }
}

// Gives the codes of columns 4i to 4i + 3 as the bytes of codes[i].
template <WeightFormat kFormat, typename Lanes, typename Word>
HADAL_HOST_DEVICE HADAL_INLINE void DecodeCodes(const Lanes& lanes, const SubBlock<Word>& sub,
                                                Word (&codes)[8]) {
  constexpr BlockType kType = TypeOf(kFormat);
  if constexpr (kType.words == 8) {
    HADAL_UNROLL
    for (int i = 0; i < 8; ++i) codes[i] = sub.words[i];
  } else {
    Word nibbles[4];
    if constexpr (kType.book != Book::kNone) {
      LookUpNibbles<kFormat>(lanes, sub, nibbles);
    } else {
      HADAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        nibbles[i] = kType.words >= 4 ? sub.words[i] : PlaneBits(sub.words, i);
        if constexpr (kType.words == 3) nibbles[i] |= PlaneBit(sub.words[2], i, 2);
      }
    }
    HADAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType.table != Table::kNone) {
        lanes.template Translate<kFormat>(nibbles[i], codes[2 * i], codes[2 * i + 1]);
      } else {
        Word high = {};
        if constexpr (kType.words == 5) high = PlaneBit(sub.words[4], i, 0);
        if constexpr (kType.words == 6) high = PlaneBits(sub.words + 4, i);
        codes[2 * i] = (nibbles[i] & 0x0f0f0f0fU) | (high << 4 & 0xf0f0f0f0U);
        codes[2 * i + 1] = (nibbles[i] >> 4 & 0x0f0f0f0fU) | (high & 0xf0f0f0f0U);
      }
    }
  }
}

template <typename Float>
struct Scale {
  Float scale;
  Float minimum = Float();
};

// A head's floats, with the format's constant factor. Sub-blocks that share a head share these.
template <WeightFormat kFormat, typename Lanes, typename Word>
HADAL_HOST_DEVICE HADAL_INLINE Scale<typename Lanes::Float> DecodeHead(const Lanes& lanes,
                                                                       Word head) {
  constexpr BlockType kType = TypeOf(kFormat);
  if constexpr (kType.head == Head::kExponent) {
    return {.scale = lanes.FromBits(head << 23 | ((head - 1U) >> 9 & 0x00400000U)) * 0.5F};
  } else if constexpr (kType.head == Head::kTensor) {
    return {.scale = lanes.FromBits(head) * 128.0F};  // E4M3 passes through F16, which loses 2^8.
  } else if constexpr (kType.head == Head::kTwoHalves) {
    const auto m = lanes.Half(head >> 16);
    return {.scale = lanes.Half(head & 0xffffU), .minimum = kType.side_bits == 0 ? m : -m};
  } else if constexpr (kType.book == Book::kNone || kType.book == Book::kIq3S) {
    return {.scale = lanes.Half(head)};
  } else {
    return {.scale = lanes.Half(head) * (kType.book == Book::kIq3Xxs ? 0.25F : 0.125F)};
  }
}

// Those of the sub-block's columns from index * scale_cols on.
template <WeightFormat kFormat, typename Lanes, typename Word, typename Float>
HADAL_HOST_DEVICE HADAL_INLINE Scale<Float> DecodeScale(const Lanes& lanes,
                                                        const SubBlock<Word>& sub,
                                                        const Scale<Float>& head, int index) {
  using enum WeightFormat;
  const Word side = sub.side;
  Word factor = {};
  if constexpr (kFormat == kQ2K) {
    return {.scale = head.scale * lanes.ToFloat(side >> 8 * index & 15U),
            .minimum = head.minimum * lanes.ToFloat(side >> (8 * index + 4) & 15U)};
  } else if constexpr (kFormat == kQ4K || kFormat == kQ5K) {
    return {.scale = head.scale * lanes.ToFloat(side & 63U),
            .minimum = head.minimum * lanes.ToFloat(side >> 6)};
  } else if constexpr (TypeOf(kFormat).head == Head::kTensor) {
    return {.scale = head.scale * lanes.Half((side >> 8 * index & 0x7fU) << 7 |
                                             (side >> 8 * index & 0x80U) << 8)};
  } else if constexpr (kFormat == kQ3K || kFormat == kIq4Xs) {
    factor = (side >> 6 * index & 63U) - 32U;
  } else if constexpr (kFormat == kQ6K) {
    factor = (side >> 8 * index & 255U) - 128U;
  } else if constexpr (kFormat == kIq1S) {
    factor = (side >> 5 & 6U) | (side >> 11 & 8U) | 1U;
  } else if constexpr (kFormat == kIq1M) {
    factor = (side >> (15 + 3 * index) & 14U) | 1U;
  } else if constexpr (kFormat == kIq2Xxs || kFormat == kIq3Xxs) {
    factor = (sub.words[TypeOf(kFormat).words - 1] << 1 & 30U) | 1U;
  } else if constexpr (kFormat == kIq2Xs) {
    factor = (side << 1 >> 4 * index & 30U) | 1U;
  } else if constexpr (kFormat == kIq2S) {
    factor = (side >> (3 + 8 * index) & 30U) | 1U;
  } else if constexpr (kFormat == kIq3S) {
    factor = side >> 7 | 1U;
  } else {
    static_assert(TypeOf(kFormat).side_bits == 0);
    return head;
  }
  return {.scale = head.scale * lanes.ToFloat(factor)};
}

}  // namespace hadal::blocks
