// The products, for vectors of any width. A source for each instruction set includes this, with
// that set turned on, and gives it Lanes as in units.h that also have
//   kLanes, kVectorsAtOnce   rows in a vector, and the vectors whose codes fit the registers
//   Ints                     a vector of signed integers
//   Ready<format>(codes)     the codes as AddDots takes them
//   AddDots<format, n>(sums, codes, values)   adds the products of n words with 4n values
//   kZero<format>            what AddDots leaves of the format's zero, for the caller to cancel
//
// A lane is a row, so nothing is summed across lanes. A sub-block is decoded into registers once,
// and all tokens pass over it. With one token, memory bounds the speed of all but the smallest
// formats.
#pragma once

#include "backend/blocks/products.h"

namespace hadal::blocks {

template <typename Vector>
HADAL_INLINE Vector LoadVector(const void* address) {
  Vector vector;
  __builtin_memcpy(&vector, address, sizeof(vector));
  return vector;
}

template <WeightFormat kFormat, typename Lanes>
struct DecodedRows {
  using Float = typename Lanes::Float;
  using Ints = typename Lanes::Ints;
  static constexpr BlockType kType = TypeOf(kFormat);
  static constexpr int kParts = kType.num_scales();

  HADAL_INLINE void Decode(const std::byte* unit, int row, int index, Scale<Float> head) {
    const auto sub = LoadSubBlock<kFormat>(Lanes(), unit, row, index);
    DecodeCodes<kFormat>(Lanes(), sub, codes);
    HADAL_UNROLL
    for (auto& word : codes) word = Lanes::template Ready<kFormat>(word);
    if constexpr (LayoutOf(kFormat).heads > 1) head = DecodeHead<kFormat>(Lanes(), sub.head);
    HADAL_UNROLL
    for (int i = 0; i < kParts; ++i) scales[i] = DecodeScale<kFormat>(Lanes(), sub, head, i);
  }

  // Without the input's scale.
  HADAL_INLINE Float Multiply(const Input& input) const {
    constexpr int kWords = 8 / kParts;
    Float total = {};
    HADAL_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const Ints negated_sum = Ints{} + input.negated_sums[kParts == 1 ? 2 : i];
      const Ints dots = Lanes::template AddDots<kFormat, kWords>(
          negated_sum * Lanes::template kZero<kFormat>, codes + i * kWords,
          input.values + 4 * i * kWords);
      const Float part = __builtin_convertvector(dots, Float) * scales[i].scale;
      total = i == 0 ? part : total + part;
      if constexpr (kType.has_minimums()) {
        total -= __builtin_convertvector(negated_sum, Float) * scales[i].minimum;
      }
    }
    return total;
  }

  typename Lanes::Word codes[8];
  Scale<Float> scales[kParts];
};

// One token uses each word as it is decoded, which leaves registers free.
template <WeightFormat kFormat, typename Lanes, bool kOneToken>
[[gnu::noinline]] void MultiplyAs(const Product& given) {
  using Float = typename Lanes::Float;
  constexpr int kLanes = Lanes::kLanes;
  constexpr int kAtOnce = Lanes::kVectorsAtOnce;
  constexpr int kUnitBytes = LayoutOf(kFormat).bytes;
  // The hardware's prefetcher stops at each page, and does not know the next product.
  constexpr int kAhead = CeilDiv(2048, kUnitBytes);
  constexpr int kStepBytes = kUnitBytes / kUnitSubBlocks;
  const Product product = given;  // A copy cannot be changed by the stores to `sums`.
  const int sub_blocks = product.cols / kSubBlockCols;
  const int num_units = (sub_blocks + kUnitSubBlocks - 1) / kUnitSubBlocks;
  __builtin_memset(product.sums, 0, sizeof(float) * kProductRows * product.num_tokens);
  for (int number = 0; number < num_units; ++number) {
    const std::byte* first = product.units + number * kUnitBytes;
    const auto unit_of = [&](int row) { return first + row / kUnitRows * product.strip_bytes; };
    const std::byte* wanted = first + kAhead * kUnitBytes;
    if (number + kAhead >= num_units && product.next != nullptr) {
      wanted = product.next + (number + kAhead - num_units) * kUnitBytes;
    }
    Scale<Float> heads[kProductRows / kLanes] = {};
    if constexpr (LayoutOf(kFormat).heads <= 1) {
      HADAL_UNROLL
      for (int row = 0; row < kProductRows; row += kLanes) {
        heads[row / kLanes] = DecodeHead<kFormat>(
            Lanes(), LoadHead<kFormat>(Lanes(), unit_of(row), row % kUnitRows, 0));
      }
    }
    const int done = number * kUnitSubBlocks;
    const int count = number + 1 < num_units ? kUnitSubBlocks : sub_blocks - done;
#pragma GCC unroll 1
    for (int index = 0; index < count; ++index) {
      HADAL_UNROLL
      for (int line = 0; line < kStepBytes; line += 64) {
        __builtin_prefetch(wanted + index * kStepBytes + line);
        __builtin_prefetch(wanted + index * kStepBytes + line + product.strip_bytes);
      }
      const auto multiply_rows = [&](int row) __attribute__((always_inline)) {
        DecodedRows<kFormat, Lanes> rows[kAtOnce];
        HADAL_UNROLL
        for (int v = 0; v < kAtOnce; ++v) {
          const int at = row + v * kLanes;
          rows[v].Decode(unit_of(at), at % kUnitRows, index, heads[at / kLanes]);
        }
        float* sums = product.sums + row;
        int token = 0;
        do {
          const Input& input = product.inputs[token][done + index];
          Float results[kAtOnce];
          HADAL_UNROLL
          for (int v = 0; v < kAtOnce; ++v) {
            results[v] =
                LoadVector<Float>(sums + v * kLanes) + rows[v].Multiply(input) * input.scale;
          }
          HADAL_UNROLL
          for (int v = 0; v < kAtOnce; ++v)
            __builtin_memcpy(sums + v * kLanes, &results[v], sizeof(Float));
          sums += kProductRows;
        } while (!kOneToken && ++token < product.num_tokens);
      };
      if constexpr (kOneToken) {
        HADAL_UNROLL
        for (int row = 0; row < kProductRows; row += kAtOnce * kLanes) multiply_rows(row);
      } else {
#pragma GCC unroll 1
        for (int row = 0; row < kProductRows; row += kAtOnce * kLanes) multiply_rows(row);
      }
    }
  }
}

template <typename Lanes>
void Multiply(const Product& product) {
  if (product.num_tokens == 0) return;
  Visit(product.format, [&](auto format) {
    constexpr bool kWide = Lanes::kLanes >= 8;  // The portable lanes would gain nothing.
    if (product.num_tokens == 1) return MultiplyAs<format.value, Lanes, kWide>(product);
    MultiplyAs<format.value, Lanes, false>(product);
  });
}

// The compiler vectorises these loops.
template <typename Lanes>
void Round(const float* values, int count, Input* inputs) {
  constexpr float kSmallest = 0x1p-100F;
  constexpr float kRounder = 0x1.8p23F;  // Added to a float, leaves an integer in its low bits.
  for (Input* input = inputs; input < inputs + count; ++input, values += kSubBlockCols) {
    int32_t largest_bits =
        __builtin_bit_cast(int32_t, kSmallest);  // In this order NaN is the largest.
#pragma GCC unroll 1
    for (int i = 0; i < kSubBlockCols; ++i) {
      const int32_t bits = __builtin_bit_cast(int32_t, values[i]) & INT32_MAX;
      largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    const float scale = __builtin_bit_cast(float, largest_bits) / 127;
    const float inverse = 1 / scale;
    Input rounded = {.scale = scale};
#pragma GCC unroll 1
    for (int i = 0; i < kSubBlockCols; ++i) {
      rounded.values[i] =
          static_cast<int8_t>(__builtin_bit_cast(int32_t, values[i] * inverse + kRounder));
    }
    for (int half = 0; half < 2; ++half) {
      int32_t sum = 0;
#pragma GCC unroll 1
      for (int i = 0; i < kSubBlockCols / 2; ++i)
        sum += rounded.values[half * kSubBlockCols / 2 + i];
      rounded.negated_sums[half] = -sum;
      rounded.negated_sums[2] -= sum;
    }
    *input = rounded;
  }
}

}  // namespace hadal::blocks
