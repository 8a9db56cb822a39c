// Many tokens times weights in any format but F16 and F32, in BF16.
#include "backend/gpu/gemm/mma_tiles.cuh"
#include "backend/gpu/gemm/mma_tiles.h"

namespace hadal::gpu {
namespace {

struct PlainBf16 {
  static constexpr bool kScaled = false;
  static constexpr int kWidenedSteps = 0;

  __device__ static void Mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MmaBf16(d, a, b0, b1);
  }
};

struct WidenedBf16 : PlainBf16 {
  static constexpr int kWidenedSteps = 2;

  // A lane has every other run of 32 columns of a row.
  __device__ HADAL_INLINE static void Widen(const tiles::Params& params, const std::byte* unit,
                                            std::byte* strip, float* /*scales*/) {
    const PackedMatrix& matrix = params.gemm.weight;
    const int row = LaneIndex() % kStripRows;
#pragma unroll 1
    for (int index = LaneIndex() / kStripRows; index < blocks::kUnitSubBlocks; index += 2) {
      uint32_t pairs[kSubBlockPairs];
      if (matrix.element == Element::kE2m1) {
        const uint4 words = reinterpret_cast<const uint4*>(unit)[4 * row + index];
        const auto scale = static_cast<uint32_t>(unit[kE2m1ScalesOffset + 4 * row + index]);
        WidenE2m1(words.x, scale, pairs);
        WidenE2m1(words.y, scale, pairs + 4);
        WidenE2m1(words.z, scale, pairs + 8);
        WidenE2m1(words.w, scale, pairs + 12);
      } else if (matrix.element == Element::kE4m3) {
        const float scale = *reinterpret_cast<const float*>(unit + tiles::kStripBytes);
#pragma unroll
        for (int i = 0; i < kSubBlockPairs; ++i) {
          const uint32_t word = reinterpret_cast<const uint32_t*>(
              unit + PieceOffset(row, 2 * index + i / 8))[i / 2 % 4];
          const float2 pair = UnpackE4m3(word >> i % 2 * 16);
          pairs[i] = PackBf16(pair.x * scale, pair.y * scale);
        }
      } else {
        VisitSubBlocks(matrix.format, [&](auto format) {
          SubBlockWeights<decltype(format)::value> weights;
          weights.Load(unit, LogicalRow(row), index);
          weights.Widen(DeviceBook(params.book.start), pairs);
        });
      }
      StoreSubBlock(pairs, row, index, strip, sizeof(tiles::Panel));
    }
  }
};

}  // namespace

bool CanTile(const Stream& stream, WeightFormat format) {
  return format != WeightFormat::kF16 && format != WeightFormat::kF32 &&
         stream.max_shared_bytes() >= sizeof(tiles::Shared<WidenedBf16>);
}

// Tiles do not split their columns, so a few long ones would leave most of the chip idle.
bool PrefersTiles(const Stream& stream, const Gemm& gemm) {
  constexpr int kShortCols = 512;
  if (gemm.routed()) return gemm.routing.capacity == kTileTokens;
  if (gemm.parts > 1 || gemm.x.rows <= kTileTokens / 2 || !CanTile(stream, gemm.weight.format))
    return false;
  return gemm.weight.cols <= kShortCols ||
         2 * TokenTiles(gemm) * RowTiles(gemm, tiles::kRows) >= stream.num_sms();
}

void RunTiles(Stream& stream, const Gemm& gemm) {
  const Element element = gemm.weight.element;
  const TileKernel narrow = element == Element::kE4m3   ? stream.chip().fp8_tiles
                            : element == Element::kE2m1 ? stream.chip().mxfp4_tiles
                                                        : nullptr;
  if (narrow != nullptr && gemm.allow_fp8_input && gemm.weight.row_scales == nullptr &&
      gemm.up.row_scales == nullptr)
    return narrow(stream, gemm);
  const tiles::Params params = {.gemm = gemm,
                                .x = static_cast<const std::byte*>(gemm.x.data),
                                .row_bytes = 2 * gemm.x.stride,
                                .group_stride_bytes = 2 * gemm.x_group_stride,
                                .group_bytes = 2 * gemm.weight.cols};
  if (element == Element::kBf16) return tiles::Launch<PlainBf16>(stream, params);
  tiles::Launch<WidenedBf16>(stream, params);
}

}  // namespace hadal::gpu
