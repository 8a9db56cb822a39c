#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/numeric.h"
#include "checkpoint/blocks/values.h"

namespace hadal {
namespace {

template <typename T>
T LoadUnaligned(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <size_t kSize>
std::array<float, kSize> Tabulate(float (*decode)(uint8_t)) {
  std::array<float, kSize> table;
  for (size_t code = 0; code < kSize; ++code) table[code] = decode(code);
  return table;
}

// Columns [first, end) of a row, which share `scale`.
void DecodeRun(WeightFormat format, const std::byte* row, int64_t first, int64_t end, float scale,
               float* out) {
  static const auto kE4m3 = Tabulate<256>(E4m3ToFloat);
  static const auto kE2m1 = Tabulate<16>(E2m1ToFloat);
  switch (format) {
    case WeightFormat::kF32:
      for (int64_t i = first; i < end; ++i) out[i] = LoadUnaligned<float>(row, i);
      return;
    case WeightFormat::kBf16:
      for (int64_t i = first; i < end; ++i) out[i] = Bf16ToFloat(LoadUnaligned<uint16_t>(row, i));
      return;
    case WeightFormat::kF16:
      for (int64_t i = first; i < end; ++i) out[i] = F16ToFloat(LoadUnaligned<uint16_t>(row, i));
      return;
    case WeightFormat::kMxfp4:
      for (int64_t i = first; i < end; i += 2) {
        const auto pair = LoadUnaligned<uint8_t>(row, i / 2);
        out[i] = scale * kE2m1[pair & 15];
        out[i + 1] = scale * kE2m1[pair >> 4];
      }
      return;
    case WeightFormat::kFp8Block:
    case WeightFormat::kFp8SmallBlock:
    case WeightFormat::kFp8Channel:
      for (int64_t i = first; i < end; ++i) out[i] = scale * kE4m3[LoadUnaligned<uint8_t>(row, i)];
      return;
    default:
      HADAL_CHECK(false, "{} has no decoder", TraitsOf(format).name);
  }
}

}  // namespace

float LoadFloat(const std::byte* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kBf16:
      return Bf16ToFloat(LoadUnaligned<uint16_t>(data, index));
    case DType::kF16:
      return F16ToFloat(LoadUnaligned<uint16_t>(data, index));
    case DType::kE4m3:
      return E4m3ToFloat(LoadUnaligned<uint8_t>(data, index));
    case DType::kE8m0:
      return E8m0ToFloat(LoadUnaligned<uint8_t>(data, index));
    default:
      HADAL_CHECK(dtype == DType::kF32);
      return LoadUnaligned<float>(data, index);
  }
}

StoredMatrix StoredMatrix::Rows(int64_t first, int64_t count) const {
  HADAL_CHECK(first + count <= rows, "rows {} + {} of {}", first, count, rows);
  StoredMatrix part = *this;
  part.rows = count;
  part.values += first * row_stride_bytes;
  if (const int block = TraitsOf(format).scale_rows; block > 0) {
    HADAL_CHECK(first % block == 0, "row {}", first);
    part.scales += ScaleOffset(first);
  }
  return part;
}

StoredMatrix StoredMatrix::Cols(int64_t first, int64_t count) const {
  HADAL_CHECK(first + count <= cols, "columns {} + {} of {}", first, count, cols);
  const FormatTraits& traits = TraitsOf(format);
  StoredMatrix part = *this;
  part.cols = count;
  part.values += RowBytes(format, first);
  if (traits.scale_cols > 0) {
    HADAL_CHECK(first % traits.scale_cols == 0, "column {}", first);
    if (traits.scale_rows > 0) part.scales += first / traits.scale_cols * ElementBytes(scale_dtype);
  }
  return part;
}

int64_t StoredMatrix::ValueExtent() const {
  return (rows - 1) * row_stride_bytes + RowBytes(format, cols);
}

int64_t StoredMatrix::ScaleExtent() const {
  const FormatTraits traits = TraitsOf(format);
  if (traits.scale_rows == 0) return 0;
  const int64_t in_row = traits.scale_cols > 0 ? CeilDiv(cols, int64_t{traits.scale_cols}) : 1;
  return ScaleOffset(rows - 1) + in_row * ElementBytes(scale_dtype);
}

int64_t StoredMatrix::ScaleOffset(int64_t row) const {
  const int block = TraitsOf(format).scale_rows;
  return block > 0 ? row / block * scale_stride * ElementBytes(scale_dtype) : 0;
}

float StoredMatrix::ScaleAt(int64_t row, int64_t col) const {
  const FormatTraits& traits = TraitsOf(format);
  if (traits.scale_rows == 0) return 1.0F;
  const int64_t block_col = traits.scale_cols > 0 ? col / traits.scale_cols : 0;
  return LoadFloat(scales, scale_dtype, row / traits.scale_rows * scale_stride + block_col);
}

void StoredMatrix::DecodeRow(int64_t row, float* out) const {
  const std::byte* source = values + row * row_stride_bytes;
  if (IsBlockFormat(format)) {
    return blocks::DecodeStoredRow(format, {source, scales + ScaleOffset(row), tensor_scale}, cols,
                                   out);
  }
  const int64_t run = TraitsOf(format).scale_cols > 0 ? TraitsOf(format).scale_cols : cols;
  for (int64_t first = 0; first < cols; first += run) {
    DecodeRun(format, source, first, std::min(first + run, cols), ScaleAt(row, first), out);
  }
}

}  // namespace hadal
