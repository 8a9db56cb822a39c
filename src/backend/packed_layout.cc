#include "backend/packed_layout.h"

#include "backend/backend.h"

namespace hadal {
namespace {

Element ElementOf(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32:
      return Element::kSplitF32;
    case WeightFormat::kBf16:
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
  const auto take = [&](size_t bytes) {
    void* start = static_cast<std::byte*>(base) + offset;
    offset += RoundUp(bytes, kBufferAlignment);
    return start;
  };
  PackedMatrix packed = {.element = ElementOf(shape.format),
                         .groups = shape.groups,
                         .rows = shape.rows,
                         .cols = shape.cols};
  const bool scaled = packed.element == Element::kE4m3;
  packed.units_per_strip = CeilDiv(shape.cols, UnitCols(packed.element));
  packed.group_strips = RoundUp(packed.strips(), scaled ? kStripsPerScale : 1);
  const size_t strips = static_cast<size_t>(shape.groups) * packed.group_strips;
  const size_t units = strips * packed.units_per_strip;
  packed.values = static_cast<std::byte*>(take(units * UnitBytes(packed.element)));
  if (scaled)
    packed.block_scales = static_cast<float*>(take(units / kStripsPerScale * sizeof(float)));
  if (shape.format == WeightFormat::kFp8Channel) {
    packed.row_scales = static_cast<float*>(take(strips * kStripRows * sizeof(float)));
  }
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
  part.first_strip += first * group_strips;
  part.groups = count;
  return part;
}

PackedMatrix PackedMatrix::Rows(int first, int count) const {
  PackedMatrix part = *this;
  part.first_strip += first / kStripRows;
  part.rows = count;
  return part;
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
