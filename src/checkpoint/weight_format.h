// The number formats that a weight matrix may be stored in.
#pragma once

#include <cstdint>
#include <string_view>

namespace hadal {

enum class WeightFormat {
  kF32,
  kBf16,
  kF16,
  kFp8Block,       // E4M3 with one scale per 128 x 128 block; edge blocks are partial.
  kFp8Channel,     // E4M3 with one scale per row.
  kMxfp4,          // E2M1, the even column in the low nibble, with one E8M0 scale per 32 columns.
  kFp8SmallBlock,  // As kFp8Block, with blocks of 32 x 32.

  // The rest are block formats (block_formats.h). All but the last are GGUF's, whose scales lie
  // among the values.
  kQ8Zero,
  kQ4Zero,
  kQ4One,
  kQ5Zero,
  kQ5One,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq1S,
  kIq1M,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,
  kIq4Nl,
  kIq4Xs,
  kMxfp4Blocks,
  kNvfp4Blocks,
  kNvfp4,  // E2M1 as in kMxfp4, with one E4M3 scale per 16 columns and a float for the matrix.
};

inline constexpr int kFp8BlockSize = 128;
inline constexpr int kFp8SmallBlockSize = 32;
inline constexpr int kMxfp4GroupSize = 32;
inline constexpr int kNvfp4GroupSize = 16;

struct FormatTraits {
  std::string_view name;
  int value_bits;  // Of GGUF's block formats, 0: see RowBytes().
  // The rows and columns that share a scale. 0 rows: there are no scales apart from the values.
  // 0 columns: a whole row.
  int scale_rows;
  int scale_cols;
  int col_multiple;  // A matrix has a multiple of this many columns.
  int cut_granule;   // Ranks cut its rows or columns only at multiples of this.
};

FormatTraits TraitsOf(WeightFormat format);

// Of the values of this many columns.
int64_t RowBytes(WeightFormat format, int64_t cols);

}  // namespace hadal
