// Lays out the input of the kernels that decode weights in registers.
//
// There a lane decodes 32 adjacent weights of a row, where wgmma expects it to hold four bytes of
// every 16. So the input's columns are put in the same order. A block takes a row, and a thread the
// same pair of columns of each of a unit's four runs of 32. Bound by memory.
#include "backend/gpu/core/device.cuh"
#include "backend/gpu/gemm/sm90/decoding.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kRuns = 4;

// The grid is [rows, groups]. With `by_tile` the rows are only those of the product's tiles.
__global__ void __launch_bounds__(kThreads)
    OrderInputKernel(const __grid_constant__ Gemm gemm, OrderedInput input, bool by_tile) {
  BeginKernel();
  int64_t row = blockIdx.x;
  if (by_tile) {
    const ExpertTile tile = gemm.routing.tiles[row / kTileTokens];
    if (row % kTileTokens >= tile.rows) return;
    row = tile.first_row + row % kTileTokens;
  }
  const Bf16* x = gemm.x.Row<Bf16>(row) + blockIdx.y * gemm.x_group_stride;
  uint4* out = input.pieces + row * input.row_pieces + blockIdx.y * input.group_pieces;
  const int tasks = gemm.weight.units_per_strip * kRuns;
  for (int first = threadIdx.x; first < 4 * tasks; first += 4 * blockDim.x) {
    uint32_t pairs[4][kRuns];
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const int piece = first + i / kRuns * blockDim.x;
      const int col = piece / 16 * 128 + i % kRuns * 32 + piece % 16 * 2;
      pairs[i / kRuns][i % kRuns] =
          col < gemm.weight.cols ? *reinterpret_cast<const uint32_t*>(x + col) : 0;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int piece = first + i * blockDim.x;
      if (piece < 4 * tasks) out[piece] = {pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]};
    }
  }
}

}  // namespace

OrderedInput OrderInput(Stream& stream, Scratch& scratch, const Gemm& gemm) {
  const int units = gemm.weight.units_per_strip;
  const int pieces = units * 16;
  const int groups = gemm.routed() || gemm.x_group_stride == 0 ? 1 : gemm.weight.groups;
  const OrderedInput input = {.pieces = scratch.Take<uint4>(gemm.x.rows * groups * pieces),
                              .row_pieces = groups * pieces,
                              .group_pieces = groups == 1 ? 0 : pieces};
  const bool by_tile = gemm.routing.others > 0 && gemm.routing.x_rows == nullptr;
  stream.Launch(OrderInputKernel,
                {.grid = dim3(by_tile ? gemm.routing.count * kTileTokens : gemm.x.rows, groups),
                 .block = dim3(std::min(RoundUp(units * kRuns, kWarpSize), kThreads))},
                gemm, input, by_tile);
  return input;
}

}  // namespace hadal::gpu::sm90
