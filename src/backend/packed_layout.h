// How weights lie in a GPU's memory. One layout serves all of its matrix kernels, and the CPU's for
// the experts that are left to the host.
//
// A matrix is cut into strips of 16 rows, and a strip into units of one block of columns. A strip's
// units are contiguous, so a warp streams them in order. A unit is the image that wgmma reads from
// shared memory: 128 bytes a row, with 16-byte piece p of row r at p ^ (r % 8). An E2M1 unit has
// plain rows of 64 bytes, followed by four scale bytes for each row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/matrix.h"
#include "base/portable.h"

namespace hadal {

enum class Element {
  kBf16,
  kF16,
  kSplitF32,  // A float as the sum of two BF16.
  kE4m3,
  kE2m1,
};

inline constexpr int kStripRows = 16;
inline constexpr int kStripsPerScale = kFp8BlockSize / kStripRows;
inline constexpr int kRowBytes = 128;
inline constexpr int kE2m1RowBytes = 64;
inline constexpr int kE2m1ScalesOffset = kStripRows * kE2m1RowBytes;

// An E2M1 scale is stored as the exponent of the BF16 that multiplies WidenE2m1's values. To fit,
// it leaves out this factor, which the kernels apply to their sums.
inline constexpr float kE2m1SumFactor = 0x1p24F;
inline constexpr int kE2m1ScaleShift = 102;  // Added to the E8M0 code.
inline constexpr int kLargestE2m1Scale = 254 - kE2m1ScaleShift;

HADAL_HOST_DEVICE constexpr int UnitCols(Element element) {
  switch (element) {
    case Element::kSplitF32:
      return 32;
    case Element::kBf16:
    case Element::kF16:
      return 64;
    case Element::kE4m3:
    case Element::kE2m1:
      break;
  }
  return 128;
}

HADAL_HOST_DEVICE constexpr int UnitBytes(Element element) {
  return kStripRows * (element == Element::kE2m1 ? kE2m1RowBytes + 4 : kRowBytes);
}

// A strip's rows are shuffled so that each wgmma thread ends up with four adjacent outputs.
HADAL_HOST_DEVICE constexpr int LogicalRow(int stored) {
  return stored % 8 / 2 * 4 + stored / 8 * 2 + stored % 2;
}
HADAL_HOST_DEVICE constexpr int StoredRow(int logical) {
  return logical / 2 % 2 * 8 + logical / 4 * 2 + logical % 2;
}

// A view of some groups, and of the same rows in each. Strips are numbered across all groups.
struct PackedMatrix {
  Element element = Element::kBf16;
  int groups = 0;
  int rows = 0;
  int cols = 0;
  int units_per_strip = 0;
  int first_strip = 0;
  int group_strips = 0;  // From one group to the next.
  std::byte* values = nullptr;
  float* block_scales = nullptr;  // E4M3: [strips / kStripsPerScale, units_per_strip]
  float* row_scales = nullptr;  // FP8 per channel, whose block scales are 1: [strips * kStripRows]

  HADAL_HOST_DEVICE bool absent() const { return rows == 0; }
  HADAL_HOST_DEVICE int strips() const { return CeilDiv(rows, kStripRows); }
  // Indices past the last strip give the last one, so that edge tiles can load blindly.
  HADAL_HOST_DEVICE int Strip(int group, int index) const {
    return first_strip + group * group_strips + (index < strips() ? index : strips() - 1);
  }
  HADAL_HOST_DEVICE std::byte* Units(int strip) const {
    return values + int64_t{strip} * units_per_strip * UnitBytes(element);
  }
  HADAL_HOST_DEVICE float* BlockScales(int strip) const {
    return block_scales + int64_t{strip / kStripsPerScale} * units_per_strip;
  }

  PackedMatrix Groups(int first, int count) const;
  PackedMatrix Rows(int first, int count) const;  // `first` is a multiple of kFp8BlockSize.
};

size_t PackedBytes(const MatrixShape& shape);
PackedMatrix Packed(const Matrix& matrix);

// MatrixUse::kLatentUp keeps the key half a second time, transposed: in FP8 blocks if the matrix
// is, otherwise in BF16.
PackedMatrix TransposedKeys(const Matrix& kv_b);

}  // namespace hadal
