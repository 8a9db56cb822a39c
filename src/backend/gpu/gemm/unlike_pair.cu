#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/unlike_pair.h"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 128;

// The grid is [tiles or tokens, runs of 4 * kThreads columns]. Bound by memory.
__global__ void JoinPairKernel(const __grid_constant__ Gemm gemm, const Bf16* gates,
                               const Bf16* ups) {
  BeginKernel();
  ExpertTile tile = {.first_row = static_cast<int32_t>(blockIdx.x), .rows = 1};
  if (gemm.routed()) tile = gemm.routing.tiles[blockIdx.x];
  const int col = (blockIdx.y * kThreads + threadIdx.x) * 4;
  if (col >= (tile.channels > 0 ? tile.channels : gemm.out.cols)) return;
  for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    const auto load = [&](const Bf16* values) {
      const uint2 packed = *reinterpret_cast<const uint2*>(values + row * gemm.out.cols + col);
      return float4{UnpackBf16(packed.x).x, UnpackBf16(packed.x).y, UnpackBf16(packed.y).x,
                    UnpackBf16(packed.y).y};
    };
    StoreBf16x4(gemm.out.Row<Bf16>(row) + col, SwiGlu(load(gates), load(ups), gemm.swiglu_limit),
                false);
  }
}

}  // namespace

void RunUnlikePair(Stream& stream, const Gemm& gemm) {
  Scratch scratch(stream);
  Gemm halves[2] = {gemm, gemm};
  halves[1].weight = gemm.up;
  for (Gemm& half : halves) {
    half.up = {};
    half.half_of_gated = true;
    half.out = TakeActivations(scratch, gemm.out.rows, gemm.out.cols);
  }
  RunGemms(stream, halves);
  stream.Launch(JoinPairKernel,
                {.grid = dim3(gemm.routed() ? gemm.routing.count : gemm.out.rows,
                              CeilDiv(gemm.out.cols, 4 * kThreads)),
                 .block = kThreads,
                 .stage = gemm.stage()},
                gemm, halves[0].out.Row<Bf16>(0), halves[1].out.Row<Bf16>(0));
}

}  // namespace hadal::gpu
