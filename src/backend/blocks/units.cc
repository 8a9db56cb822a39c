#include "backend/blocks/units.h"

#include "checkpoint/blocks/values.h"
#include "checkpoint/stored_matrix.h"

namespace hadal::blocks {
namespace {

struct LoadingLane : OneLane {
  template <int kBytes>
  static uint32_t Load(const std::byte* address) {
    uint32_t value = 0;
    std::memcpy(&value, address, kBytes);
    return value;
  }
};

}  // namespace

RandomUnits RandomUnits::Of(WeightFormat format, float deviation) {
  const int bytes = TypeOf(format).head_bytes();
  const uint32_t copies = bytes == 1 ? 0x01010101 : bytes == 2 ? 0x00010001 : 1;
  const UnitLayout layout = LayoutOf(format);
  return {TypeOf(format).head == Head::kTensor ? layout.side_offset : layout.head_offset,
          layout.head_offset, HeadOfRandomBlocks(format, deviation) * copies};
}

void PackStrip(const StoredMatrix& stored, int64_t first_row, std::byte* units) {
  const int sub_blocks = stored.cols / kSubBlockCols;
  Visit(stored.format, [&](auto format) {
    constexpr int kBytes = LayoutOf(format.value).bytes;
    for (int row = 0; row < kUnitRows; ++row) {
      const bool present = first_row + row < stored.rows;
      const int64_t from = present ? first_row + row : 0;
      const StoredRow source = {stored.values + from * stored.row_stride_bytes,
                                stored.scales + stored.ScaleOffset(from), stored.tensor_scale};
      std::byte* unit = units;
      for (int first = 0; first < sub_blocks; first += kUnitSubBlocks, unit += kBytes) {
        PackUnitRow<format.value>(source, first, present ? sub_blocks : 0, unit, row);
      }
    }
  });
}

void DecodeStripRow(WeightFormat format, const std::byte* units, int row, int cols, float* out) {
  const int unit_bytes = LayoutOf(format).bytes;
  for (int index = 0; index < cols / kSubBlockCols; ++index) {
    const SubBlock<uint32_t> sub = Visit(format, [&](auto constant) {
      return LoadSubBlock<constant.value>(
          LoadingLane(), units + index / kUnitSubBlocks * unit_bytes, row, index % kUnitSubBlocks);
    });
    DecodeValues(format, sub, out + index * kSubBlockCols);
  }
}

}  // namespace hadal::blocks
