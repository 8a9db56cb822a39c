// How weights lie in a GPU's memory. One layout serves all of its matrix kernels, and the CPU's for
// the experts that are left to the host.
//
// A matrix is cut into strips of 16 rows, and a strip into units of one block of columns. A strip's
// units are contiguous, so a warp streams them in order. A unit is the image that wgmma reads from
// shared memory: 128 bytes a row, with 16-byte piece p of row r at p ^ (r % 8). An E2M1 unit has
// plain rows of 64 bytes, followed by four scale bytes for each row. A group's scales follow its
// strips, so one copy moves it. The block formats have units of their own (blocks/units.h).
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/matrix.h"
#include "base/portable.h"

namespace hadal {

enum class Element {
  kBf16,
  kF16,
  kSplitF32,  // A float as the sum of two BF16.
  kE4m3,
  kE2m1,
  kE4m3Small,  // A unit of E4M3, then a float for every 32 of its columns.
  kBlocks,     // PackedMatrix::format says which.
};

// These share kernels that decode 32 columns of a row at a time.
HADAL_HOST_DEVICE constexpr bool HasSubBlocks(Element element) {
  return element == Element::kE4m3Small || element == Element::kBlocks;
}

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

// Likewise, what a GPU's kernels leave out of the weights of elements with sub-blocks.
inline constexpr float kSubBlockSumFactor = 0x1p31F;

HADAL_HOST_DEVICE constexpr int UnitCols(Element element) {
  switch (element) {
    case Element::kSplitF32:
      return 32;
    case Element::kBf16:
    case Element::kF16:
      return 64;
    case Element::kE4m3:
    case Element::kE2m1:
    case Element::kE4m3Small:
    case Element::kBlocks:
      break;
  }
  return 128;
}

inline constexpr int kSmallScalesOffset = kStripRows * kRowBytes;
inline constexpr int kSmallScales = UnitCols(Element::kE4m3Small) / kFp8SmallBlockSize;
inline constexpr int kSmallUnitBytes = kSmallScalesOffset + kSmallScales * sizeof(float);

// Of the elements without sub-blocks.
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

// Eight E2M1 codes share a word, the even ones in its low half. In a BF16, bit 15 and bits 8 to 6
// hold a code's value times 2^-126, subnormal included. The first three codes of a half lie three
// bits apart, so that one shift and one mask place each; the fourth takes the bits that are left.
HADAL_HOST_DEVICE constexpr uint32_t InterleaveE2m1(uint32_t nibbles) {
  // Bytes 0 to 3 each have an even code below an odd one. This parts the two, a half apart.
  const auto pair = [nibbles](int byte) {
    return (nibbles >> (8 * byte) & 15) | (nibbles >> (8 * byte + 4) & 15) << 16;
  };
  const auto spread = [](uint32_t codes) {
    return (codes & 0x80008) << 12 | (codes & 0x70007) << 6;
  };
  return spread(pair(0)) | spread(pair(1)) >> 3 | spread(pair(2)) >> 6 | (pair(3) & 0xc000c) << 11 |
         (pair(3) & 0x30003) << 10;
}

// Where a 16-byte piece lies in a unit of any element but kE2m1 and kBlocks.
HADAL_HOST_DEVICE constexpr int PieceOffset(int row, int piece) {
  return row * kRowBytes + (piece ^ (row % 8)) * 16;
}

// A view of some groups, and of the same rows in each.
struct PackedMatrix {
  Element element = Element::kBf16;
  WeightFormat format = WeightFormat::kBf16;
  int unit_bytes = 0;
  int groups = 0;
  int rows = 0;
  int cols = 0;
  int units_per_strip = 0;
  int64_t group_bytes = 0;  // From one group to the next.
  int64_t far_bytes = 0;    // Added for groups below 0, which lie in other memory.
  // These three are group 0's.
  std::byte* values = nullptr;
  float* block_scales = nullptr;  // E4M3: [strips / kStripsPerScale, units_per_strip]
  float* row_scales = nullptr;  // FP8 per channel, whose block scales are 1: [strips * kStripRows]

  HADAL_HOST_DEVICE bool absent() const { return rows == 0; }
  HADAL_HOST_DEVICE int strips() const { return CeilDiv(rows, kStripRows); }
  // Indices past the last strip give the last one, so that edge tiles can load blindly.
  HADAL_HOST_DEVICE int Strip(int index) const { return index < strips() ? index : strips() - 1; }
  HADAL_HOST_DEVICE int64_t GroupOffset(int group) const {
    return group * group_bytes + (group < 0 ? far_bytes : 0);
  }
  HADAL_HOST_DEVICE std::byte* Units(int group, int strip) const {
    return values + GroupOffset(group) + int64_t{Strip(strip)} * units_per_strip * unit_bytes;
  }
  HADAL_HOST_DEVICE float* BlockScales(int group, int strip) const {
    return block_scales + (GroupOffset(group) >> 2) +
           Strip(strip) / kStripsPerScale * units_per_strip;
  }
  HADAL_HOST_DEVICE float* RowScales(int group) const {
    return row_scales + (GroupOffset(group) >> 2);
  }

  bool SharesKernelWith(const PackedMatrix& other) const {
    return element == other.element && (element != Element::kBlocks || format == other.format);
  }

  PackedMatrix Groups(int first, int count) const;
  PackedMatrix Rows(int first, int count) const;  // `first` is a multiple of kFp8BlockSize.
};

// Throws kInvalidArgument if a scale of an MXFP4 matrix is too large for this layout.
void CheckE2m1Scales(const StoredMatrix& stored);

// GGUF's MXFP4 as kMxfp4, whose layout it shares. Any other matrix is returned as it is.
StoredMatrix Packable(const StoredMatrix& stored, std::vector<uint8_t>& storage);

// The floats that follow the values in a unit of kE4m3Small.
std::array<float, kSmallScales> SmallScales(const StoredMatrix& stored, int strip, int unit);

size_t PackedBytes(const MatrixShape& shape);
PackedMatrix Packed(const Matrix& matrix);

// A matrix of a use other than kPlain keeps its keys a second time, transposed: in FP8 blocks if
// the whole kv_b_proj is, otherwise in BF16.
PackedMatrix TransposedKeys(const Matrix& kv_b);

}  // namespace hadal
