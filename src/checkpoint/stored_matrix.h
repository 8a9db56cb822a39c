// A weight matrix in the format that a checkpoint stores it in. It borrows host memory, which need
// not be aligned.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/tensor.h"
#include "checkpoint/weight_format.h"

namespace hadal {

struct StoredMatrix {
  WeightFormat format = WeightFormat::kBf16;
  int64_t rows = 0;
  int64_t cols = 0;
  const std::byte* values = nullptr;
  int64_t row_stride_bytes = 0;
  const std::byte* scales = nullptr;  // Row-major over the grid of scale blocks.
  DType scale_dtype = DType::kF32;    // kF32, kBf16, kF16 or kE8m0; kE8m0 in MXFP4, kE4m3 in NVFP4.
  int64_t scale_stride = 0;           // In scales.
  float tensor_scale = 1;             // NVFP4 has this further factor.

  // A part of the matrix. It must start on the boundary of a scale block.
  StoredMatrix Rows(int64_t first, int64_t count) const;
  StoredMatrix Cols(int64_t first, int64_t count) const;

  // The bytes from the first value to the end of the last, and likewise of the scales.
  int64_t ValueExtent() const;
  int64_t ScaleExtent() const;
  // The bytes of scales before those of a row.
  int64_t ScaleOffset(int64_t row) const;

  // The factor that applies to element (row, col); 1 without scales apart from the values.
  float ScaleAt(int64_t row, int64_t col) const;

  // Writes the `cols` scaled values of one row.
  void DecodeRow(int64_t row, float* out) const;
};

// Element `index` of an array of kF32, kBf16, kF16, kE4m3 or kE8m0.
float LoadFloat(const std::byte* data, DType dtype, int64_t index);

}  // namespace hadal
