// Applies the float scales of FP8 blocks exactly, without a second set of sums.
#pragma once

#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// Holds the sums of two strips in multiples of the signed mantissa of their latest scales. What is
// left of a scale is a power of two, which weights or instructions take exactly.
class BlockScales {
 public:
  // Returns that power of two. The whole warp calls it, with the same scale.
  template <int kRuns>
  __device__ HADAL_INLINE float Adopt(int strip, float scale, float (&sums)[2][kRuns][4]) {
    const uint32_t bits = __float_as_uint(scale);
    const float mantissa = __uint_as_float((bits & 0x807fffffU) | 0x3f800000U);
    if (__any_sync(kAllLanes, mantissa != mantissas_[strip])) {
      const float ratio = __fdividef(mantissas_[strip], mantissa);
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) sums[strip][i / 4][i % 4] *= ratio;
      mantissas_[strip] = mantissa;
    }
    return __uint_as_float(bits & 0x7f800000U);
  }

  // What the sums lack at the end.
  __device__ float Factor(int strip) const { return mantissas_[strip]; }

  // For weights in BF16: four E4M3 times the power, as two pairs.
  __device__ static uint32_t PowerForWidening(float power) {
    return PackBf16(power * (0x1p120F / kLateFactor), power * (0x1p120F / kLateFactor));
  }
  __device__ static void Widen(uint32_t word, uint32_t power, uint32_t* pairs) {
    pairs[0] = MultiplyBf16(WidenE4m3<0>(word), power);
    pairs[1] = MultiplyBf16(WidenE4m3<1>(word), power);
  }
  __device__ float FactorAfterWidening(int strip) const { return Factor(strip) * kLateFactor; }

 private:
  // WidenE4m3 lacks 2^120. This much of it waits for the end, so that a scale's exponent fits too.
  static constexpr float kLateFactor = 0x1p31F;

  float mantissas_[2] = {1, 1};
};

}  // namespace hadal::gpu
