// What every matrix kernel does with its sums: four adjacent outputs of one token at a time.
#pragma once

#include "backend/gpu/core/device.cuh"
#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu {

// Applies the scales that the inner loops leave out. `row` is a multiple of 4.
__device__ inline float4 FinishSums(const PackedMatrix& matrix, int group, int row, float4 sums) {
  const float factor = matrix.element == Element::kE2m1 ? kE2m1SumFactor
                       : HasSubBlocks(matrix.element)   ? kSubBlockSumFactor
                                                        : 1.0F;
  float4 scales = {factor, factor, factor, factor};
  if (matrix.row_scales != nullptr) {
    scales = *reinterpret_cast<const float4*>(matrix.RowScales(group) + row);
  }
  return {sums.x * scales.x, sums.y * scales.y, sums.z * scales.z, sums.w * scales.w};
}

// From the sums of a strip by eight tokens, as a matrix instruction leaves them. Lanes 4 apart hold
// the same two tokens and alternate rows, and swap to get QuadToken() and four rows from QuadRow()
// on.
__device__ inline float4 GatherQuad(const float* d) {
  const bool odd = LaneIndex() / 4 % 2 == 1;
  const float upper = __shfl_xor_sync(kAllLanes, odd ? d[0] : d[1], 4);
  const float lower = __shfl_xor_sync(kAllLanes, odd ? d[2] : d[3], 4);
  return odd ? float4{upper, d[1], lower, d[3]} : float4{d[0], upper, d[2], lower};
}
__device__ inline int QuadToken() { return LaneIndex() % 4 * 2 + LaneIndex() / 4 % 2; }
__device__ inline int QuadRow() { return LaneIndex() / 8 * 4; }

__device__ inline float4 SwiGlu(float4 gate, float4 up, float limit) {
  const float bound = limit > 0 ? limit : kInfinity;
  const auto one = [bound](float g, float u) {
    g = fminf(g, bound);
    return __fdividef(g, 1 + __expf(-g)) * fminf(fmaxf(u, -bound), bound);
  };
  return {one(gate.x, up.x), one(gate.y, up.y), one(gate.z, up.z), one(gate.w, up.w)};
}

// Each output has one writer, so adding in memory is deterministic, and it saves waiting for a
// load.
__device__ inline void StoreBf16x4(Bf16* target, float4 values, bool accumulate) {
  const uint2 packed = {PackBf16(values.x, values.y), PackBf16(values.z, values.w)};
  if (!accumulate) {
    *reinterpret_cast<uint2*>(target) = packed;
    return;
  }
  AddBf16x4(target, packed);
}

// Stores outputs `row` to `row + 3` of a group, or those of them that exist.
__device__ inline void StoreOutputs(const Gemm& gemm, int token, int group, int row,
                                    float4 values) {
  const int count = min(4, gemm.weight.rows - row);
  const int col = group * gemm.out_group_stride + row;
  const bool wide = gemm.out.dtype == DType::kF32;
  float* floats = gemm.out.Row<float>(token) + col;
  Bf16* halves = gemm.out.Row<Bf16>(token) + col;
  const bool aligned = wide ? reinterpret_cast<uintptr_t>(floats) % 16 == 0
                            : reinterpret_cast<uintptr_t>(halves) % 8 == 0;
  if (count == 4 && aligned && gemm.bias == nullptr && !(wide && gemm.accumulate)) {
    if (wide) {
      *reinterpret_cast<float4*>(floats) = values;
    } else {
      StoreBf16x4(halves, values, gemm.accumulate);
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const float value = values.x + (gemm.bias != nullptr ? gemm.bias[col + i] : 0.0F);
    if (wide) {
      floats[i] = value + (gemm.accumulate ? floats[i] : 0.0F);
    } else {
      halves[i] = __float2bfloat16(value + (gemm.accumulate ? __bfloat162float(halves[i]) : 0.0F));
    }
    values = {values.y, values.z, values.w, 0};
  }
}

}  // namespace hadal::gpu
