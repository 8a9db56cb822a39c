// The outputs of the kernels that decode weights in registers (decoding.cuh).
#pragma once

#include "backend/gpu/gemm/sm90/decoding_plan.cuh"

namespace hadal::gpu::sm90 {

// A warp's strip of one half by all tokens, in runs of eight tokens.
using HalfSums = float[kTileTokens / 2];

__device__ inline float4 ScaledRun(const HalfSums& sums, int run, float factor) {
  const float* d = sums + 4 * run;
  return {d[0] * factor, d[1] * factor, d[2] * factor, d[3] * factor};
}

// For BF16 without a bias. Four runs at a time have no branch, so that their latencies overlap.
template <bool kGated, bool kAccumulate>
__device__ HADAL_INLINE void StorePlainly(const DecodingPlan& plan, const Tile& tile,
                                          const HalfSums (&sums)[2], float factor) {
  const Gemm& gemm = plan.gemm;
  const int row = (plan.FirstStrip(tile, 0) + WarpIndex()) * kStripRows + LaneIndex() % 4 * 4;
  const int tokens = tile.tokens - LaneIndex() / 4;
  const int ends[2] = {row < gemm.weight.rows ? tokens : 0,
                       plan.halves == 2 && row + kHalfRows < gemm.weight.rows ? tokens : 0};
  Bf16* out = gemm.out.Row<Bf16>(tile.first_token + LaneIndex() / 4) +
              tile.io_group * gemm.out_group_stride + row;
#pragma unroll
  for (int first = 0; first < kTileTokens / 8; first += 4) {
    if (8 * first >= tile.tokens) break;
    uint2 packed[4][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int half = 0; half < (kGated ? 1 : 2); ++half) {
        float4 v = ScaledRun(sums[half], first + i, factor);
        if constexpr (kGated)
          v = SwiGlu(v, ScaledRun(sums[1], first + i, factor), gemm.swiglu_limit);
        packed[i][half] = {TransposeFragment(PackBf16(v.x, v.y)),
                           TransposeFragment(PackBf16(v.z, v.w))};
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i, out += 8 * gemm.out.stride) {
#pragma unroll
      for (int half = 0; half < (kGated ? 1 : 2); ++half) {
        if (8 * (first + i) >= ends[half]) continue;
        if constexpr (kAccumulate) {
          AddBf16x4(out + half * kHalfRows, packed[i][half]);
        } else {
          *reinterpret_cast<uint2*>(out + half * kHalfRows) = packed[i][half];
        }
      }
    }
  }
}

// Stores the sums times `factor`.
__device__ HADAL_INLINE void StoreHalves(const DecodingPlan& plan, const Tile& tile,
                                         HalfSums (&sums)[2], float factor) {
  const Gemm& gemm = plan.gemm;
  if (gemm.gated()) return StorePlainly<true, false>(plan, tile, sums, factor);
  if (gemm.out.dtype == DType::kBf16 && gemm.bias == nullptr && gemm.weight.rows % 4 == 0) {
    return gemm.accumulate ? StorePlainly<false, true>(plan, tile, sums, factor)
                           : StorePlainly<false, false>(plan, tile, sums, factor);
  }
#pragma unroll 1
  for (int first = 0; first < tile.tokens; first += 16) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = i / 2, half = i % 2;
      const float4 v = ScaledRun(sums[half], run, factor);
      const float d[4] = {v.x, v.y, v.z, v.w};
      const float4 quad = GatherQuad(d);
      const int token = first + 8 * run + QuadToken();
      const int row = (plan.FirstStrip(tile, half) + WarpIndex()) * kStripRows + QuadRow();
      if (half < plan.halves && token < tile.tokens && row < gemm.weight.rows)
        StoreOutputs(gemm, tile.first_token + token, tile.io_group, row, quad);
    }
    // Moving the sums down costs less than eight times the code would.
#pragma unroll
    for (HalfSums& half : sums) {
#pragma unroll
      for (int i = 8; i < kTileTokens / 2; ++i) half[i - 8] = half[i];
    }
  }
}

}  // namespace hadal::gpu::sm90
