#include "backend/packed_layout.h"

#include <algorithm>
#include <cstring>

#include "backend/batch.h"
#include "backend/blocks/units.h"
#include "base/error.h"

namespace hadal {
namespace {

Element ElementOf(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32:
      return Element::kSplitF32;
    case WeightFormat::kBf16:
      return Element::kBf16;
    case WeightFormat::kFp8SmallBlock:
      return Element::kE4m3Small;
    case WeightFormat::kF16:
      return Element::kF16;
    case WeightFormat::kMxfp4:
    case WeightFormat::kMxfp4Blocks:
      return Element::kE2m1;
    case WeightFormat::kFp8Block:
    case WeightFormat::kFp8Channel:
      return Element::kE4m3;
    default:
      HADAL_CHECK(IsBlockFormat(format));
      return Element::kBlocks;
  }
}

int UnitBytesOf(WeightFormat format) {
  static_assert(blocks::kUnitRows == kStripRows && blocks::kUnitCols == UnitCols(Element::kBlocks));
  const Element element = ElementOf(format);
  if (element == Element::kE4m3Small) return kSmallUnitBytes;
  return element == Element::kBlocks ? blocks::LayoutOf(format).bytes : UnitBytes(element);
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
                         .format = shape.format,
                         .unit_bytes = UnitBytesOf(shape.format),
                         .groups = shape.groups,
                         .rows = shape.rows,
                         .cols = shape.cols};
  const bool scaled = packed.element == Element::kE4m3;
  packed.units_per_strip = CeilDiv(shape.cols, UnitCols(packed.element));
  const size_t strips = RoundUp(packed.strips(), scaled ? kStripsPerScale : 1);
  const size_t units = strips * packed.units_per_strip;
  packed.values = static_cast<std::byte*>(take(units * packed.unit_bytes));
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
  const bool whole = kv_b.use == MatrixUse::kLatentUp;
  const bool exact = whole && kv_b.format == WeightFormat::kFp8Block;
  return {.format = exact ? kv_b.format : WeightFormat::kBf16,
          .groups = kv_b.groups,
          .rows = kv_b.cols,
          .cols = whole ? kNopeDim : kv_b.rows};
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

StoredMatrix Packable(const StoredMatrix& stored, std::vector<uint8_t>& storage) {
  if (stored.format != WeightFormat::kMxfp4Blocks) return stored;
  constexpr int kBytes = kMxfp4GroupSize / 2;
  const int64_t count = stored.cols / kMxfp4GroupSize;
  storage.resize(stored.rows * count * (kBytes + 1));
  uint8_t* values = storage.data();
  uint8_t* scales = values + stored.rows * count * kBytes;
  const StoredMatrix planar = {.format = WeightFormat::kMxfp4,
                               .rows = stored.rows,
                               .cols = stored.cols,
                               .values = reinterpret_cast<const std::byte*>(values),
                               .row_stride_bytes = count * kBytes,
                               .scales = reinterpret_cast<const std::byte*>(scales),
                               .scale_dtype = DType::kE8m0,
                               .scale_stride = count};
  for (int64_t row = 0; row < stored.rows; ++row) {
    const std::byte* block = stored.values + row * stored.row_stride_bytes;
    for (int64_t i = 0; i < count; ++i, block += kBytes + 1, values += kBytes) {
      *scales++ = std::to_integer<uint8_t>(block[0]);
      std::array<uint16_t, kBytes / 2> pairs;  // Columns 2n and 2n + 1, below those 16 further.
      std::memcpy(pairs.data(), block + 1, kBytes);
      for (int n = 0; n < kBytes / 2; ++n) {
        values[n] = (pairs[n] & 0x0f) | (pairs[n] >> 4 & 0xf0);
        values[kBytes / 2 + n] = (pairs[n] >> 4 & 0x0f) | (pairs[n] >> 8 & 0xf0);
      }
    }
  }
  return planar;
}

std::array<float, kSmallScales> SmallScales(const StoredMatrix& stored, int strip, int unit) {
  std::array<float, kSmallScales> scales = {};
  for (int i = 0; i < kSmallScales; ++i) {
    const int col = (unit * kSmallScales + i) * kFp8SmallBlockSize;
    if (col < stored.cols) scales[i] = stored.ScaleAt(strip * kStripRows, col);
  }
  return scales;
}

size_t PackedBytes(const MatrixShape& shape) {
  size_t offset = 0;
  Place(shape, nullptr, offset);
  if (shape.use != MatrixUse::kPlain) Place(TransposedKeysShape(shape), nullptr, offset);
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
