// The formats whose values are small integers with a scale for every 16 or 32: GGUF's block types,
// and NVFP4. Each is one row of a table here, one reader (blocks/stored.h) and one decoder
// (blocks/sub_block.h), which every back end shares.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "base/portable.h"
#include "checkpoint/weight_format.h"

namespace hadal {

// Nothing for a type that is not a matrix format of Hadal's.
std::optional<WeightFormat> FormatOfGgufType(uint32_t id);

namespace blocks {

inline constexpr int kSubBlockCols = 32;

// Turns a nibble into a code.
enum class Table { kNone, kIq1, kIq2, kIq3Xxs, kIq3S, kIq4, kE2m1 };

// Turns an index into several nibbles.
enum class Book { kIq1, kIq2Xxs, kIq2Xs, kIq2S, kIq3Xxs, kIq3S, kNone };

HADAL_HOST_DEVICE constexpr int BookSize(Book book) {
  constexpr int kSizes[] = {2048, 256, 512, 1024, 256, 512, 0};
  return kSizes[static_cast<int>(book)];
}

// With all of them side by side.
HADAL_HOST_DEVICE constexpr int BookStart(Book book) {
  int start = 0;
  for (int i = 0; i < static_cast<int>(book); ++i) start += BookSize(static_cast<Book>(i));
  return start;
}

// Every codebook, each from its BookStart() on. An entry is a word of nibbles (sub_block.h); in IQ3
// only the low nibble of each byte is used.
struct alignas(64) Codebooks {
  uint32_t entries[BookStart(Book::kNone)];
};

HADAL_HOST_DEVICE constexpr int EntryValues(Book book) {
  return book == Book::kIq3Xxs || book == Book::kIq3S ? 4 : 8;
}

// The floats that a block's integer scales are multiplied by.
enum class Head {
  kHalf,       // D, in F16.
  kTwoHalves,  // D, and above it M, which scales the minimums.
  kExponent,   // E8M0.
  kTensor,     // StoredMatrix::tensor_scale.
};

// A value is scale * (code - zero) + minimum.
struct BlockType {
  const char* name;
  int gguf_id;  // -1: none.
  int block_cols;
  int block_bytes;
  Head head;
  int head_offset;  // In a stored block.
  int words;        // These two are the sizes of a SubBlock's parts.
  int side_bits;
  int scale_cols;
  int zero;  // 0 or a power of two.
  int largest_code;
  Table table = Table::kNone;
  Book book = Book::kNone;

  HADAL_HOST_DEVICE constexpr bool has_minimums() const { return head == Head::kTwoHalves; }
  HADAL_HOST_DEVICE constexpr int head_bytes() const {
    return head == Head::kExponent ? 1 : head == Head::kHalf ? 2 : 4;
  }
  HADAL_HOST_DEVICE constexpr int num_scales() const { return kSubBlockCols / scale_cols; }
};

inline constexpr WeightFormat kFirstFormat = WeightFormat::kQ8Zero;
inline constexpr WeightFormat kLastFormat = WeightFormat::kNvfp4;

inline constexpr auto kFormats = [] {
  constexpr int kFirst = static_cast<int>(kFirstFormat);
  std::array<WeightFormat, static_cast<int>(kLastFormat) + 1 - kFirst> formats;
  for (int i = 0; i < std::ssize(formats); ++i) formats[i] = WeightFormat{kFirst + i};
  return formats;
}();

HADAL_HOST_DEVICE constexpr BlockType TypeOf(WeightFormat format) {
  using enum Head;
  using enum WeightFormat;
  switch (format) {
    case kQ8Zero:
      return {"Q8_0", 8, 32, 34, kHalf, 0, 8, 0, 32, 128, 255};
    case kQ4Zero:
      return {"Q4_0", 2, 32, 18, kHalf, 0, 4, 0, 32, 8, 15};
    case kQ4One:
      return {"Q4_1", 3, 32, 20, kTwoHalves, 0, 4, 0, 32, 0, 15};
    case kQ5Zero:
      return {"Q5_0", 6, 32, 22, kHalf, 0, 5, 0, 32, 16, 31};
    case kQ5One:
      return {"Q5_1", 7, 32, 24, kTwoHalves, 0, 5, 0, 32, 0, 31};
    case kQ2K:
      return {"Q2_K", 10, 256, 84, kTwoHalves, 80, 2, 16, 16, 0, 3};
    case kQ3K:
      return {"Q3_K", 11, 256, 110, kHalf, 108, 3, 12, 16, 4, 7};
    case kQ4K:
      return {"Q4_K", 12, 256, 144, kTwoHalves, 0, 4, 12, 32, 0, 15};
    case kQ5K:
      return {"Q5_K", 13, 256, 176, kTwoHalves, 0, 5, 12, 32, 0, 31};
    case kQ6K:
      return {"Q6_K", 14, 256, 210, kHalf, 208, 6, 16, 16, 32, 63};
    case kIq1S:
      return {"IQ1_S", 19, 256, 50, kHalf, 0, 1, 16, 32, 16, 25, Table::kIq1, Book::kIq1};
    case kIq1M:
      return {"IQ1_M", 29, 256, 56, kHalf, 48, 1, 22, 16, 16, 25, Table::kIq1, Book::kIq1};
    case kIq2Xxs:
      return {"IQ2_XXS", 16, 256, 66, kHalf, 0, 2, 0, 32, 64, 107, Table::kIq2, Book::kIq2Xxs};
    case kIq2Xs:
      return {"IQ2_XS", 17, 256, 74, kHalf, 0, 2, 8, 16, 64, 107, Table::kIq2, Book::kIq2Xs};
    case kIq2S:
      return {"IQ2_S", 22, 256, 82, kHalf, 0, 2, 16, 16, 64, 107, Table::kIq2, Book::kIq2S};
    case kIq3Xxs:
      return {"IQ3_XXS", 18, 256, 98, kHalf, 0, 3, 0, 32, 64, 126, Table::kIq3Xxs, Book::kIq3Xxs};
    case kIq3S:
      return {"IQ3_S", 21, 256, 110, kHalf, 0, 3, 12, 32, 16, 31, Table::kIq3S, Book::kIq3S};
    case kIq4Nl:
      return {"IQ4_NL", 20, 32, 18, kHalf, 0, 4, 0, 32, 128, 241, Table::kIq4};
    case kIq4Xs:
      return {"IQ4_XS", 23, 256, 136, kHalf, 0, 4, 6, 32, 128, 241, Table::kIq4};
    case kMxfp4Blocks:
      return {"MXFP4", 39, 32, 17, kExponent, 0, 4, 0, 32, 16, 28, Table::kE2m1};
    case kNvfp4Blocks:
      return {"NVFP4", 40, 64, 36, kTensor, 0, 4, 16, 16, 16, 28, Table::kE2m1};
    case kNvfp4:
      return {"NVFP4", -1, 32, 16, kTensor, 0, 4, 16, 16, 16, 28, Table::kE2m1};
    case kF32:
    case kBf16:
    case kF16:
    case kFp8Block:
    case kFp8Channel:
    case kMxfp4:
    case kFp8SmallBlock:
      break;
  }
  return {};
}

struct TableWords {
  uint32_t words[4];
};

// The 16 codes of the format's table. Twice an E2M1 value is an integer, and so is eight times one
// of IQ1's. Above the rank of a codebook's value, a bit takes its negative, or in IQ1 subtracts 1/8
// instead of adding it.
HADAL_HOST_DEVICE constexpr TableWords TableOf(WeightFormat format) {
  constexpr int kValues[][16] = {
      {},
      {-7, 1, 9, 0, -9, -1, 7},
      {8, 25, 43, 0, -8, -25, -43},
      {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
      {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15},
      {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
      {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
  const BlockType type = TypeOf(format);
  TableWords table = {};
  for (int i = 0; i < 16; ++i) {
    const uint32_t code = kValues[static_cast<int>(type.table)][i] + type.zero;
    table.words[i / 4] |= code << i % 4 * 8;
  }
  return table;
}

template <WeightFormat kFormat>
using FormatConstant = std::integral_constant<WeightFormat, kFormat>;

// Returns visit(FormatConstant<format>()), for a block format.
template <WeightFormat kFrom = kFirstFormat, WeightFormat kTo = kLastFormat, typename Visitor>
HADAL_HOST_DEVICE HADAL_INLINE auto Visit(WeightFormat format, const Visitor& visit) {
  if constexpr (kFrom == kTo) {
    return visit(FormatConstant<kFrom>());
  } else {
    constexpr int kMiddle = (static_cast<int>(kFrom) + static_cast<int>(kTo)) / 2;
    if (format <= WeightFormat{kMiddle}) return Visit<kFrom, WeightFormat{kMiddle}>(format, visit);
    return Visit<WeightFormat{kMiddle + 1}, kTo>(format, visit);
  }
}

}  // namespace blocks

HADAL_HOST_DEVICE constexpr bool IsBlockFormat(WeightFormat format) {
  return format >= blocks::kFirstFormat;
}

}  // namespace hadal
