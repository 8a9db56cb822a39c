// A weight matrix in the format that a checkpoint stores it in. It borrows host memory, which need
// not be aligned.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/tensor.h"

namespace hadal {

enum class WeightFormat {
  kF32,
  kBf16,
  kF16,
  kFp8Block,       // E4M3 with one scale per 128 x 128 block; edge blocks are partial.
  kFp8Channel,     // E4M3 with one scale per row.
  kMxfp4,          // E2M1, the even column in the low nibble, with one E8M0 scale per 32 columns.
  kFp8SmallBlock,  // As kFp8Block, with blocks of 32 x 32.
};

inline constexpr int kFp8BlockSize = 128;
inline constexpr int kFp8SmallBlockSize = 32;
inline constexpr int kMxfp4GroupSize = 32;

struct FormatTraits {
  std::string_view name;
  int value_bits;
  // The rows and columns that share a scale. 0 rows: there are no scales. 0 columns: a whole row.
  int scale_rows;
  int scale_cols;
  int col_multiple;  // A matrix has a multiple of this many columns.
  int cut_granule;   // Ranks cut its rows or columns only at multiples of this.
};

FormatTraits TraitsOf(WeightFormat format);

struct StoredMatrix {
  WeightFormat format = WeightFormat::kBf16;
  int64_t rows = 0;
  int64_t cols = 0;
  const std::byte* values = nullptr;
  int64_t row_stride_bytes = 0;
  const std::byte* scales = nullptr;  // Row-major over the grid of scale blocks.
  DType scale_dtype = DType::kF32;    // kF32, kBf16, kF16 or kE8m0; always kE8m0 for MXFP4.
  int64_t scale_stride = 0;           // In scales.

  // A part of the matrix. It must start on the boundary of a scale block.
  StoredMatrix Rows(int64_t first, int64_t count) const;
  StoredMatrix Cols(int64_t first, int64_t count) const;

  // The bytes from the first value to the end of the last, and likewise of the scales.
  int64_t ValueExtent() const;
  int64_t ScaleExtent() const;
  // The bytes of scales before those of a row.
  int64_t ScaleOffset(int64_t row) const;

  // The factor that applies to element (row, col); 1 in the formats without scales.
  float ScaleAt(int64_t row, int64_t col) const;

  // Writes the `cols` scaled values of one row.
  void DecodeRow(int64_t row, float* out) const;
};

// Element `index` of an array of kF32, kBf16, kF16, kE4m3 or kE8m0.
float LoadFloat(const std::byte* data, DType dtype, int64_t index);

}  // namespace hadal
