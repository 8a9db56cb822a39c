#include "backend/packed_layout.h"

#include <algorithm>

#include "backend/batch.h"
#include "base/error.h"
#include "base/numeric.h"

namespace hadal {
namespace {

Element ElementOf(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32:
      return Element::kSplitF32;
    case WeightFormat::kBf16:
    case WeightFormat::kFp8SmallBlock:
      return Element::kBf16;
    case WeightFormat::kF16:
      return Element::kF16;
    case WeightFormat::kMxfp4:
      return Element::kE2m1;
    case WeightFormat::kFp8Block:
    case WeightFormat::kFp8Channel:
      return Element::kE4m3;
  }
  __builtin_unreachable();
}

// Lays a matrix out from byte `offset` of `base`, and moves `offset` past it.
PackedMatrix Place(const MatrixShape& shape, void* base, size_t& offset) {
  size_t group_bytes = 0;
  const auto take = [&](size_t bytes) {
    void* start = static_cast<std::byte*>(base) + offset + group_bytes;
    group_bytes += RoundUp(bytes, size_t{kRowBytes});
    return start;
  };
  PackedMatrix packed = {.element = ElementOf(shape.format),
                         .groups = shape.groups,
                         .rows = shape.rows,
                         .cols = shape.cols};
  const bool scaled = packed.element == Element::kE4m3;
  packed.units_per_strip = CeilDiv(shape.cols, UnitCols(packed.element));
  const size_t strips = RoundUp(packed.strips(), scaled ? kStripsPerScale : 1);
  const size_t units = strips * packed.units_per_strip;
  packed.values = static_cast<std::byte*>(take(units * UnitBytes(packed.element)));
  if (scaled)
    packed.block_scales = static_cast<float*>(take(units / kStripsPerScale * sizeof(float)));
  if (shape.format == WeightFormat::kFp8Channel) {
    packed.row_scales = static_cast<float*>(take(strips * kStripRows * sizeof(float)));
  }
  packed.group_bytes = static_cast<int64_t>(RoundUp(group_bytes, kBufferAlignment));
  offset += shape.groups * packed.group_bytes;
  return packed;
}

MatrixShape TransposedKeysShape(const MatrixShape& kv_b) {
  const bool exact = kv_b.format == WeightFormat::kFp8Block;
  return {.format = exact ? kv_b.format : WeightFormat::kBf16,
          .groups = kv_b.groups,
          .rows = kLatentDim,
          .cols = kNopeDim};
}

}  // namespace

PackedMatrix PackedMatrix::Groups(int first, int count) const {
  PackedMatrix part = *this;
  part.values = Units(first, 0);
  if (block_scales != nullptr) part.block_scales = BlockScales(first, 0);
  if (row_scales != nullptr) part.row_scales = RowScales(first);
  part.groups = count;
  return part;
}

PackedMatrix PackedMatrix::Rows(int first, int count) const {
  PackedMatrix part = *this;
  part.values = Units(0, first / kStripRows);
  if (block_scales != nullptr) part.block_scales = BlockScales(0, first / kStripRows);
  if (row_scales != nullptr) part.row_scales += first;
  part.rows = count;
  return part;
}

void CheckE2m1Scales(const StoredMatrix& stored) {
  uint8_t largest = 0;
  const int64_t count = stored.cols / kMxfp4GroupSize;
  for (int64_t row = 0; row < stored.rows; ++row) {
    const auto* scales =
        reinterpret_cast<const uint8_t*>(stored.scales) + row * stored.scale_stride;
    for (int64_t i = 0; i < count; ++i) largest = std::max(largest, scales[i]);
  }
  if (largest > kLargestE2m1Scale) {
    Fail(ErrorCode::kInvalidArgument,
         "an MXFP4 scale is 2^{}, above the limit of 2^{}; is the file damaged?", largest - 127,
         kLargestE2m1Scale - 127);
  }
}

StoredMatrix Packable(const StoredMatrix& stored, std::vector<uint16_t>& storage) {
  if (stored.format != WeightFormat::kFp8SmallBlock) return stored;
  storage.resize(stored.rows * stored.cols);
  std::vector<float> values(stored.cols);
  for (int64_t row = 0; row < stored.rows; ++row) {
    stored.DecodeRow(row, values.data());
    for (int64_t col = 0; col < stored.cols; ++col) {
      storage[row * stored.cols + col] = FloatToBf16(values[col]);
    }
  }
  return {.format = WeightFormat::kBf16,
          .rows = stored.rows,
          .cols = stored.cols,
          .values = reinterpret_cast<const std::byte*>(storage.data()),
          .row_stride_bytes = 2 * stored.cols};
}

size_t PackedBytes(const MatrixShape& shape) {
  size_t offset = 0;
  Place(shape, nullptr, offset);
  if (shape.use == MatrixUse::kLatentUp) Place(TransposedKeysShape(shape), nullptr, offset);
  return offset;
}

PackedMatrix Packed(const Matrix& matrix) {
  size_t offset = 0;
  return Place(matrix.shape, matrix.data, offset);
}

PackedMatrix TransposedKeys(const Matrix& kv_b) {
  size_t offset = 0;
  Place(kv_b.shape, kv_b.data, offset);
  return Place(TransposedKeysShape(kv_b.shape), kv_b.data, offset);
}

}  // namespace hadal
