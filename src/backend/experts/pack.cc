// The CPU's twin of the GPU's packing kernel, for experts that are read straight into host slots.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backend/blocks/units.h"
#include "backend/experts/disk_reader.h"
#include "backend/packed_layout.h"
#include "base/numeric.h"

namespace hadal::experts {
namespace {

// Copies what is left of a stored row from byte `first` on, and pads it with zeros.
template <size_t kWords>
std::array<uint32_t, kWords> LoadWords(std::span<const std::byte> row, size_t first) {
  std::array<uint32_t, kWords> words = {};
  if (first + sizeof(words) <= row.size()) {
    std::memcpy(words.data(), &row[first], sizeof(words));
  } else if (first < row.size()) {
    std::memcpy(words.data(), &row[first], row.size() - first);
  }
  return words;
}

// The loader would choose a clone before ThreadSanitizer is ready for that call.
#ifdef __has_feature
#if __has_feature(thread_sanitizer)
#define HADAL_NO_CLONES
#endif
#endif
#if defined(__x86_64__) && !defined(HADAL_NO_CLONES)
[[gnu::target_clones("avx2", "default")]]
#endif
void PackE2m1Row(std::span<const std::byte> values, std::span<const std::byte> scales,
                 int stored_row, int num_units, std::byte* unit) {
  for (int index = 0; index < num_units; ++index, unit += UnitBytes(Element::kE2m1)) {
    auto words = LoadWords<kE2m1RowBytes / 4>(values, size_t{kE2m1RowBytes} * index);
    for (uint32_t& word : words) word = InterleaveE2m1(word);
    std::memcpy(unit + stored_row * kE2m1RowBytes, words.data(), kE2m1RowBytes);
    // No byte carries, since the scales have been checked.
    const uint32_t shifted =
        LoadWords<1>(scales, size_t{4} * index)[0] + kE2m1ScaleShift * 0x01010101U;
    std::memcpy(unit + kE2m1ScalesOffset + 4 * stored_row, &shifted, sizeof(shifted));
  }
}

void PackWideRow(const PackedMatrix& part, std::span<const std::byte> values, int stored_row,
                 std::byte* unit) {
  for (int index = 0; index < part.units_per_strip; ++index, unit += part.unit_bytes) {
    auto words = LoadWords<kRowBytes / 4>(values, size_t{kRowBytes} * index);
    for (size_t i = 0; i < words.size() && part.element == Element::kSplitF32; ++i) {
      const auto value = std::bit_cast<float>(words[i]);
      const uint16_t high = FloatToBf16(value);
      words[i] = high | uint32_t{FloatToBf16(value - Bf16ToFloat(high))} << 16;
    }
    for (int piece = 0; piece < kRowBytes / 16; ++piece) {
      std::memcpy(unit + PieceOffset(stored_row, piece), &words[4 * piece], 16);
    }
  }
}

void PackFp8Scales(const PackedMatrix& part, const StoredMatrix& rows) {
  for (int row = 0; row < rows.rows; row += kFp8BlockSize) {
    float* scales = part.BlockScales(0, row / kStripRows);
    for (int unit = 0; unit < part.units_per_strip; ++unit) {
      scales[unit] = part.row_scales != nullptr ? 1 : rows.ScaleAt(row, unit * kFp8BlockSize);
    }
  }
  for (int row = 0; row < part.strips() * kStripRows && part.row_scales != nullptr; ++row) {
    part.row_scales[row] = row < rows.rows ? rows.ScaleAt(row, 0) : 0;
  }
}

void PackSmallScales(const PackedMatrix& part, const StoredMatrix& rows) {
  for (int strip = 0; strip < part.strips(); ++strip) {
    for (int unit = 0; unit < part.units_per_strip; ++unit) {
      const auto scales = SmallScales(rows, strip, unit);
      std::memcpy(part.Units(0, strip) + unit * part.unit_bytes + kSmallScalesOffset, &scales,
                  sizeof(scales));
    }
  }
}

}  // namespace

void PackRowsForGpu(const Matrix& target, int first_row, const StoredMatrix& stored) {
  std::vector<uint8_t> storage;
  const StoredMatrix rows = Packable(stored, storage);
  const PackedMatrix part = Packed(target).Rows(first_row, static_cast<int>(rows.rows));
  if (part.element == Element::kBlocks) {
    for (int strip = 0; strip < part.strips(); ++strip)
      blocks::PackStrip(rows, strip * kStripRows, part.Units(0, strip));
    return;
  }
  const bool narrow = part.element == Element::kE2m1;
  if (narrow) CheckE2m1Scales(rows);
  if (part.element == Element::kE4m3) PackFp8Scales(part, rows);
  if (part.element == Element::kE4m3Small) PackSmallScales(part, rows);
  const size_t row_bytes = RowBytes(rows.format, rows.cols);
  for (int row = 0; row < part.strips() * kStripRows; ++row) {
    std::span<const std::byte> values, scales;
    if (row < rows.rows) {
      values = {rows.values + row * rows.row_stride_bytes, row_bytes};
      if (narrow) scales = {rows.scales + row * rows.scale_stride, row_bytes / 16};
    }
    std::byte* strip = part.Units(0, row / kStripRows);
    if (narrow) {
      PackE2m1Row(values, scales, StoredRow(row % kStripRows), part.units_per_strip, strip);
    } else {
      PackWideRow(part, values, StoredRow(row % kStripRows), strip);
    }
  }
}

}  // namespace hadal::experts
