#include "checkpoint/weight_format.h"

#include "checkpoint/block_formats.h"

namespace hadal {

// The formats without blocks are cut like MXFP4, since narrower slices would waste most of a tile.
FormatTraits TraitsOf(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32:
      return {"F32", 32, 0, 0, 8, kMxfp4GroupSize};
    case WeightFormat::kBf16:
      return {"BF16", 16, 0, 0, 8, kMxfp4GroupSize};
    case WeightFormat::kF16:
      return {"F16", 16, 0, 0, 8, kMxfp4GroupSize};
    case WeightFormat::kFp8Block:
      return {"FP8 blocks", 8, kFp8BlockSize, kFp8BlockSize, 8, kFp8BlockSize};
    case WeightFormat::kFp8SmallBlock:
      return {"FP8 blocks of 32", 8, kFp8SmallBlockSize, kFp8SmallBlockSize, 8, kFp8SmallBlockSize};
    case WeightFormat::kFp8Channel:
      return {"FP8 per channel", 8, 1, 0, 8, kMxfp4GroupSize};
    case WeightFormat::kMxfp4:
      return {"MXFP4", 4, 1, kMxfp4GroupSize, kMxfp4GroupSize, kMxfp4GroupSize};
    case WeightFormat::kNvfp4:
      return {"NVFP4", 4, 1, kNvfp4GroupSize, blocks::kSubBlockCols, blocks::kSubBlockCols};
    default:  // blocks::TypeOf lists every format.
      const blocks::BlockType type = blocks::TypeOf(format);
      return {type.name, 0, 0, type.block_cols, type.block_cols, type.block_cols};
  }
}

int64_t RowBytes(WeightFormat format, int64_t cols) {
  if (!IsBlockFormat(format)) return cols * TraitsOf(format).value_bits / 8;
  const blocks::BlockType type = blocks::TypeOf(format);
  return cols / type.block_cols * type.block_bytes;
}

std::optional<WeightFormat> FormatOfGgufType(uint32_t id) {
  if (id == 0) return WeightFormat::kF32;
  if (id == 1) return WeightFormat::kF16;
  if (id == 30) return WeightFormat::kBf16;
  for (const WeightFormat format : blocks::kFormats) {
    if (blocks::TypeOf(format).gguf_id == int64_t{id}) return format;
  }
  return std::nullopt;
}

}  // namespace hadal
