// Many tokens in E4M3 times weights in FP8 blocks or MXFP4, for the chips whose mma.sync takes FP8:
// Ada, and the workstation Blackwell. Others run the same code with the instruction emulated.
#include "backend/gpu/gemm/mma_tiles.cuh"

namespace hadal::gpu::sm89 {
namespace {

constexpr int kStepCols = kRowBytes;
constexpr int kRoundThreads = 256;

struct PlainE4m3 {
  static constexpr bool kScaled = true;
  static constexpr int kWidenedSteps = 0;

  // 16 x 32 times 32 x 8. The operands lie as MmaBf16's do, with two values in place of each.
  __device__ static void Mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if defined(__CUDA_ARCH_FEAT_SM120_ALL) || defined(__CUDA_ARCH_FEAT_SM121_ALL) || \
    __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 == 12
    // With float sums, only the block-scaled form has the full rate. Every byte of every lane's
    // scales is 2^0, so it does not matter which of them it reads.
    asm("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.e4m3."
        "f32.ue8m0 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, {%10}, {0, 0}, {%10}, {0, 0};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(0x7f7f7f7fU));
#elif __CUDA_ARCH__ >= 890
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
        "{%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      const auto widen = [shift](uint32_t word) {
        return MultiplyBf16(WidenE4m3<0>(word >> shift), kE4m3Correction);
      };
      const uint32_t wide[4] = {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])};
      MmaBf16(d, wide, widen(b0), widen(b1));
    }
#endif
  }
};

// E2M1 is exact in E4M3, with room to spare. So a row's four scales in a unit become one, the
// largest, and the values take the rest. Only those over 2^14 times smaller lose bits.
struct E2m1AsE4m3 : PlainE4m3 {
  static constexpr int kWidenedSteps = 1;

  __device__ static void Widen(const tiles::Params& /*params*/, const std::byte* unit,
                               std::byte* strip, float* scales) {
    // The largest scale becomes 2^6. With it, WidenE2m1 gives a BF16 that has an E4M3's bits.
    constexpr int kTopScale = 127 + 126 + 6 - 120;
    constexpr int kSumShift = kE2m1ScaleShift + 6 + 24;
    static_assert(kE2m1SumFactor == 0x1p24F);
    const int row = LaneIndex() % kStripRows;
    const uint32_t all = reinterpret_cast<const uint32_t*>(unit + kE2m1ScalesOffset)[row];
    const int largest = max(max(all & 255, all >> 8 & 255), max(all >> 16 & 255, all >> 24));
    if (LaneIndex() < kStripRows) scales[row] = __uint_as_float(max(largest - kSumShift, 0) << 23);
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int index = LaneIndex() / kStripRows + 2 * pass;
      const int scale = max(kTopScale - largest + static_cast<int>(all >> 8 * index & 255), 0);
      const uint4 packed = reinterpret_cast<const uint4*>(unit)[4 * row + index];
      const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
      uint32_t bytes[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pairs[4];
        WidenE2m1(words[i], scale, pairs);
#pragma unroll
        for (uint32_t& pair : pairs) pair = (pair << 4 & 0x7fff7fffU) | (pair & 0x80008000U);
        bytes[2 * i] = PickBytes(pairs[0], pairs[1], 0x7531);
        bytes[2 * i + 1] = PickBytes(pairs[2], pairs[3], 0x7531);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<uint4*>(strip + PieceOffset(row, 2 * index + i)) = {
            bytes[4 * i], bytes[4 * i + 1], bytes[4 * i + 2], bytes[4 * i + 3]};
      }
    }
  }
};

// A thread for each eight values, and a scale for each step's. The grid is [rows, runs of columns].
// With `tiles` the rows are only theirs, since an op may have a launch for every few experts.
__global__ void RoundInputKernel(Tensor x, const ExpertTile* tiles, int cols, int steps,
                                 uint2* values, float* scales) {
  constexpr int kStepLanes = kStepCols / 8;
  BeginKernel();
  int row = blockIdx.x;
  if (tiles != nullptr) {
    const ExpertTile tile = tiles[row / kTileTokens];
    if (row % kTileTokens >= tile.rows) return;
    row = tile.first_row + row % kTileTokens;
  }
  const int item = blockIdx.y * kRoundThreads + threadIdx.x;
  float v[8] = {};
  if (8 * item < cols) Load8(x.Row<Bf16>(row) + 8 * item, v);
  float largest = 0x1p-100F;
#pragma unroll
  for (const float value : v) largest = fmaxf(largest, fabsf(value));
  const float scale = WarpMax<kStepLanes>(largest) / 448;
  if (item >= steps * kStepLanes) return;
  const float inverse = 1 / scale;
#pragma unroll
  for (float& value : v) value *= inverse;
  const int64_t at = int64_t{row} * steps * kStepLanes + item;
  values[at] = {PackE4m3(v[0], v[1], v[2], v[3]), PackE4m3(v[4], v[5], v[6], v[7])};
  if (item % kStepLanes == 0) scales[at / kStepLanes] = scale;
}

template <typename Arithmetic>
void MultiplyInFp8(Stream& stream, const Gemm& gemm) {
  Scratch scratch(stream);
  const int steps = gemm.weight.units_per_strip;
  const int cols = steps * kStepCols;
  auto* values = scratch.Take<std::byte>(gemm.x.rows * cols);
  auto* scales = scratch.Take<float>(gemm.x.rows * steps);
  const bool by_tile = gemm.routed() && gemm.routing.x_rows == nullptr;
  const int rows = by_tile ? gemm.routing.count * kTileTokens : gemm.x.rows;
  stream.Launch(RoundInputKernel,
                {.grid = dim3(rows, CeilDiv(cols, 8 * kRoundThreads)), .block = kRoundThreads},
                gemm.x, by_tile ? gemm.routing.tiles : nullptr, gemm.weight.cols, steps,
                reinterpret_cast<uint2*>(values), scales);
  tiles::Launch<Arithmetic>(
      stream,
      {.gemm = gemm, .x = values, .row_bytes = cols, .group_bytes = cols, .x_scales = scales});
}

}  // namespace

const ChipKernels kKernels = {.name = "FP8",
                              .checks_itself = true,
                              .fp8_tiles = MultiplyInFp8<PlainE4m3>,
                              .mxfp4_tiles = MultiplyInFp8<E2m1AsE4m3>};

}  // namespace hadal::gpu::sm89
