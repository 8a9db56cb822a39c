// WeightRing's pipeline for E4M3 weights and a few tokens that lie in shared memory.
//
// No product can start before its input is there, so with a few tokens the time to widen weights
// adds to the step's. E4M3 becomes F16 in one instruction and BF16 in four, so here the tokens are
// converted instead, once. A power of two for each span of them keeps every value exact that is
// within 2^-31 of the span's largest.
#pragma once

#include "backend/gpu/gemm/weight_ring.cuh"

namespace hadal::gpu {

inline constexpr int kF16Span = 8 * kWarpSize;

// A converted row has its values, in whole spans, and then a float for each span.
HADAL_HOST_DEVICE inline int F16RowCols(int cols) { return (cols + kF16Span - 1) & -kF16Span; }
inline int F16RowSize(int cols) {
  return F16RowCols(cols) + RoundUp(2 * CeilDiv(cols, kF16Span), 8);
}

// In place. The whole block calls this, and thread i reads the eight values from 8i on, in each
// 8 * blockDim.x. Every 32 columns then lie in the order in which four lanes take them.
__device__ inline void ConvertRowToF16(Bf16* row, int cols) {
  constexpr uint32_t kLeastExponent = 46;  // So that a scale over kSubBlockSumFactor is normal.
  constexpr uint32_t kPeakExponent = 14;   // In F16.
  auto* scales = reinterpret_cast<float*>(row + F16RowCols(cols));
  const int place = LaneIndex() / 4 * 32 + LaneIndex() % 2 * 16 + LaneIndex() / 2 % 2 * 4;
  const int warps = blockDim.x / kWarpSize;
  // A step waits for this chain of instructions, so two spans go through it side by side.
  constexpr int kAtOnce = 2;
#pragma unroll 1
  for (int span = WarpIndex(); span * kF16Span < cols; span += kAtOnce * warps) {
    uint32_t exponents[kAtOnce];
    uint32_t pairs[kAtOnce][4];
#pragma unroll
    for (int s = 0; s < kAtOnce; ++s) {
      const int col = (span + s * warps) * kF16Span + 8 * LaneIndex();
      float values[8];
      Unpack8(col < cols ? *reinterpret_cast<const uint4*>(row + col) : uint4{}, values);
      float peak = 0;
#pragma unroll
      for (const float value : values) peak = fmaxf(peak, fabsf(value));
      exponents[s] = max(__reduce_max_sync(kAllLanes, __float_as_uint(peak) >> 23), kLeastExponent);
      const float inverse = __uint_as_float((254 + kPeakExponent - exponents[s]) << 23);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __half2 pair =
            __floats2half2_rn(values[2 * i] * inverse, values[2 * i + 1] * inverse);
        pairs[s][i] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
    __syncwarp();  // Lanes write where other lanes read.
#pragma unroll
    for (int s = 0; s < kAtOnce; ++s) {
      const int own = span + s * warps;
      if (own * kF16Span >= cols) break;
      *reinterpret_cast<uint2*>(row + own * kF16Span + place) = {pairs[s][0], pairs[s][1]};
      *reinterpret_cast<uint2*>(row + own * kF16Span + place + 8) = {pairs[s][2], pairs[s][3]};
      if (LaneIndex() == 0) scales[own] = __uint_as_float((exponents[s] - kPeakExponent) << 23);
    }
  }
}

// Adds one unit's products to the sums of two rows by two tokens. words[b] has columns 32b to
// 32b + 31 as LoadMatrices leaves them, so each instruction stays within one scale's columns.
template <bool kSmall>
__device__ inline void MultiplyUnitInF16(const uint32_t (&words)[4][4], const uint4 (&x)[4],
                                         float4 scales, float2 x_scales, float (&sums)[4]) {
  constexpr int kParts = kSmall ? 4 : 2;
  float parts[kParts][4] = {};
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    const int block = step % 4;
    const uint32_t upper = words[block][step / 4 * 2];
    const uint32_t lower = words[block][step / 4 * 2 + 1];
    MmaF16(parts[block % kParts],
           {E4m3ToF16<0>(upper), E4m3ToF16<0>(lower), E4m3ToF16<1>(upper), E4m3ToF16<1>(lower)},
           step < 4 ? x[block].x : x[block].z, step < 4 ? x[block].y : x[block].w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float x_scale = i % 2 == 0 ? x_scales.x : x_scales.y;
    if constexpr (kSmall) {
      sums[i] += x_scale / kSubBlockSumFactor *
                 (parts[0][i] * scales.x + parts[1][i] * scales.y + parts[2][i] * scales.z +
                  parts[3][i] * scales.w);
    } else {
      sums[i] += (parts[0][i] + parts[1][i]) * (scales.x * x_scale);
    }
  }
}

template <Element kElement>
struct F16Ring : WeightRing<1> {
  static constexpr bool kInF16 = true;
  static constexpr bool kSmall = kElement == Element::kE4m3Small;
  static constexpr int kStages = Stages(kElement);
  static constexpr int kUnitBytes = kSmall ? kSmallUnitBytes : UnitBytes(kElement);
  static constexpr int kLineBytes = 128;

  // Copies are slower if they do not take whole lines of memory, so a unit keeps its place in one.
  __device__ int Lead(int index) const {
    const auto first = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(units[0]));
    return kSmall ? (first + index * step * kUnitBytes) % kLineBytes : 0;
  }

  __device__ void Fetch(int index) const {
    if (index < count) {
      const int own = LaneIndex() * 16;
      const int lead = Lead(index);
      std::byte* slot = Slot(kElement, index, 0) + own;
      const std::byte* line = units[0] + (index * step * kUnitBytes - lead + own);
#pragma unroll
      for (int offset = 0; offset < kUnitBytes; offset += kWarpSize * 16) {
        if (offset == 0 ? own >= lead : offset < kSmallScalesOffset || own <= lead)
          CopyAsync16With(cache_policy, slot + offset, line + offset);
      }
      if (!kSmall && own == 0) CopyAsync4(slot + kUnitBytes, scales[0] + index * step);
    }
    CommitCopies();
  }

  __device__ void Start(const PackedMatrix& /*matrix*/) {
    ring = HideFromAssembler(ring);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) Fetch(stage);
  }

  // As WeightRing's, for `tokens` converted rows that lie `stride` apart.
  __device__ void Multiply(int first_unit, const Bf16* rows, int stride, int cols, int tokens,
                           float (&sums)[1][1][4]) const {
    constexpr int kCols = UnitCols(kElement);
    const auto row = [&](int token) { return rows + min(token, tokens - 1) * stride; };
    const Bf16* x_row = row(LaneIndex() / 4) + LaneIndex() % 4 * 8;
    const auto* even_scales =
        reinterpret_cast<const float*>(row(LaneIndex() % 4 * 2) + F16RowCols(cols));
    const auto* odd_scales =
        reinterpret_cast<const float*>(row(LaneIndex() % 4 * 2 + 1) + F16RowCols(cols));
    const int piece = PieceOffset(LaneIndex() % kStripRows, LaneIndex() / kStripRows);
#pragma unroll 1
    for (int index = 0, unit = first_unit; index < count; ++index, unit += step) {
      uint4 x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        x[i] = *reinterpret_cast<const uint4*>(x_row + unit * kCols + 32 * i);
      const uint32_t span = static_cast<uint32_t>(unit) / (kF16Span / kCols);
      const float2 x_scales = {even_scales[span], odd_scales[span]};

      AwaitCopies<kStages - 1>();
      __syncwarp();  // Lanes read what other lanes copied.
      const std::byte* slot = Slot(kElement, index, 0) + Lead(index);
      uint32_t words[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) LoadMatrices(words[i], slot + (piece ^ 32 * i));
      const float4 block_scales = *reinterpret_cast<const float4*>(slot + kSmallScalesOffset);
      __syncwarp();
      Fetch(index + kStages);
      MultiplyUnitInF16<kSmall>(words, x, block_scales, x_scales, sums[0][0]);
    }
  }
};

// They have one strip.
template <int>
using E4m3Ring = F16Ring<Element::kE4m3>;
template <int>
using SmallE4m3Ring = F16Ring<Element::kE4m3Small>;

}  // namespace hadal::gpu
