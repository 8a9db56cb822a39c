// A block takes a token: it finds the largest magnitude, which sets the token's scale, and then a
// thread rounds eight columns at a time. Bound by memory.
#include "backend/gpu/core/block.cuh"
#include "backend/gpu/gemm/rounded_input.cuh"
#include "backend/gpu/gemm/sm120/nvfp4_input.h"
#include "base/numeric.h"

namespace hadal::gpu::sm120 {
namespace {

constexpr int kThreads = 128;
constexpr float kE2m1Max = 6;

// Eight codes in the order of a sub-block's word. Leaves the rounding error in `values`.
__device__ uint32_t TakeTerm(float (&values)[8], float scale) {
  const float inverse = 1 / scale;
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    // Times 2^-126, an E2M1 has the bits of a float, subnormal or not.
    const uint32_t bits = __float_as_uint(fminf(fabsf(values[i] * inverse), kE2m1Max) * 0x1p-126F);
    const uint32_t magnitude = (bits + (1U << 21)) >> 22;
    const uint32_t sign = __float_as_uint(values[i]) & 0x80000000U;
    values[i] -= __uint_as_float(sign | magnitude << 22) * 0x1p126F * scale;
    word |= (sign >> 28 | magnitude) << (i % 4 * 8 + i / 4 * 4);
  }
  return word;
}

__global__ void __launch_bounds__(kThreads)
    RoundToNvfp4Kernel(const __grid_constant__ Gemm gemm, Nvfp4Input input) {
  BeginKernel();
  const Tile tile = TileAt(gemm, blockIdx.x / kTileTokens, 0);
  if (blockIdx.x % kTileTokens >= tile.tokens) return;
  const int row = tile.first_token + blockIdx.x % kTileTokens;
  const Bf16* x = gemm.x.Row<Bf16>(gemm.routing.x_rows != nullptr ? gemm.routing.x_rows[row] : row);
  float largest = 0x1p-100F;
  for (int col = 8 * threadIdx.x; col < gemm.weight.cols; col += 8 * kThreads) {
    float values[8];
    Load8(x + col, values);
    largest = fmaxf(largest, tiles::LargestMagnitude(values));
  }
  const float token_scale =
      __uint_as_float(BlockMax(__float_as_uint(largest))) / (kE2m1Max * kE4m3Max);
  if (threadIdx.x == 0) input.token_scales[row] = token_scale;
  const float inverse = 1 / token_scale;
  const int lane = threadIdx.x % tiles::kStepLanes;
  for (int first = 0; first < gemm.weight.cols; first += 8 * kThreads) {
    const int col = first + 8 * threadIdx.x;
    float values[8] = {};
    if (col < gemm.weight.cols) Load8(x + col, values);
    for (float& value : values) value *= inverse;
    const int step = col / tiles::kRoundedCols;
    std::byte* target = input.steps + (step * gemm.out.rows + row) * kNvfp4InputBytes;
#pragma unroll
    for (int term = 0; term < kNvfp4Terms; ++term) {
      // The least scale is E4M3's smallest number, so that it has an inverse.
      const float wanted = fmaxf(WarpMax<2>(tiles::LargestMagnitude(values)) / kE2m1Max, 0x1p-9F);
      const uint32_t scale_code = PackE4m3(wanted, 0, 0, 0);
      const uint32_t word = TakeTerm(values, UnpackE4m3(scale_code).x);
      if (step >= gemm.weight.units_per_strip) continue;
      reinterpret_cast<uint32_t*>(target + term * kNvfp4TermBytes)[lane] = word;
      if (lane % 2 == 0)
        target[kNvfp4ScalesOffset + 8 * term + lane / 2] = static_cast<std::byte>(scale_code);
    }
  }
}

}  // namespace

Nvfp4Input RoundToNvfp4(Stream& stream, Scratch& scratch, const Gemm& gemm) {
  const int64_t rows = gemm.out.rows;
  const Nvfp4Input input = {
      .steps = scratch.Take<std::byte>(gemm.weight.units_per_strip * rows * kNvfp4InputBytes),
      .token_scales = scratch.Take<float>(rows)};
  stream.Launch(RoundToNvfp4Kernel,
                {.grid = dim3(TokenTiles(gemm) * kTileTokens), .block = kThreads}, gemm, input);
  return input;
}

}  // namespace hadal::gpu::sm120
