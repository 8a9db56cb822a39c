// The input of the tile kernels that multiply in FP8 or FP4: [steps, rows, kRoundedBytes]. A routed
// product's rows are gathered, so a step of any tile is one run of bytes.
#pragma once

#include "backend/gpu/gemm/mma_tiles.cuh"

namespace hadal::gpu::tiles {

// A token's 128 columns, and then their scales. With an odd number of pieces in a row, the same
// piece of eight tokens lies in eight different banks.
inline constexpr int kRoundedBytes = kRowBytes + 16;
inline constexpr int kRoundedCols = 128;
inline constexpr int kStepLanes = kRoundedCols / 8;
inline constexpr int kRoundingRows = 8;  // Of a block, which has a warp for each.
inline constexpr int kRoundingCols = 1024;

__device__ inline float LargestMagnitude(const float (&values)[8]) {
  float largest = 0x1p-100F;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// A Rounding has Store(values, lane, target). A whole warp calls it, with eight columns each, and
// `lane` counts within the step, whose bytes are at `target`.
template <typename Rounding>
__global__ void __launch_bounds__(kRoundingRows* kWarpSize)
    RoundInputKernel(Tensor x, ExpertTiles routing, int rows, int cols, std::byte* rounded) {
  BeginKernel();
  int row = blockIdx.x * kRoundingRows + WarpIndex();
  if (routing.count > 0) {
    // Only the tiles' rows, since an op may have a launch for every few experts.
    const ExpertTile tile = routing.tiles[row / kTileTokens];
    row = row % kTileTokens < tile.rows ? tile.first_row + row % kTileTokens : rows;
  }
  if (row >= rows) return;
  const Bf16* source = x.Row<Bf16>(routing.x_rows != nullptr ? routing.x_rows[row] : row);
  constexpr int kPasses = kRoundingCols / (8 * kWarpSize);
  const int first = blockIdx.y * kRoundingCols + 8 * LaneIndex();
  float values[kPasses][8] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int col = first + pass * 8 * kWarpSize;
    if (col < cols) Load8(source + col, values[pass]);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int64_t step = (first + pass * 8 * kWarpSize) / kRoundedCols;
    if (step / 2 * 2 * kRoundedCols >= cols) break;  // A warp has two steps.
    Rounding::Store(values[pass], LaneIndex() % kStepLanes,
                    rounded + (step * rows + row) * kRoundedBytes);
  }
}

__device__ inline const std::byte* RoundedStep(const Params& params, int step, int first_token) {
  return params.rounded + (step * params.gemm.out.rows + first_token) * kRoundedBytes;
}

// A step of eight tokens, as four instructions take it.
__device__ inline void LoadRoundedRun(const std::byte* tokens, uint32_t (&b)[4][2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t words[4];
    LoadMatrices(words,
                 tokens + LaneIndex() % 8 * kRoundedBytes + (4 * half + LaneIndex() / 8) * 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) b[2 * half + i / 2][i % 2] = words[i];
  }
}

// Rounds the input, and multiplies.
template <typename Rounding, typename Arithmetic>
void RoundAndLaunch(Stream& stream, const Gemm& gemm) {
  Scratch scratch(stream);
  const int rows = gemm.out.rows;
  const size_t steps = RoundUp(gemm.weight.units_per_strip, 2);
  auto* rounded = scratch.Take<std::byte>(steps * rows * kRoundedBytes);
  const int places = gemm.routed() ? gemm.routing.count * kTileTokens : rows;
  stream.Launch(
      RoundInputKernel<Rounding>,
      {.grid = dim3(CeilDiv(places, kRoundingRows), CeilDiv(gemm.weight.cols, kRoundingCols)),
       .block = kRoundingRows * kWarpSize},
      gemm.x, gemm.routing, rows, gemm.weight.cols, rounded);
  Launch<Arithmetic>(stream, {.gemm = gemm, .rounded = rounded});
}

}  // namespace hadal::gpu::tiles
