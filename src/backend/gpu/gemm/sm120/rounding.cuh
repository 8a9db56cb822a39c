// How inputs are rounded for the block-scaled instruction: the Roundings of rounded_input.cuh.
#pragma once

#include "backend/gpu/gemm/rounded_input.cuh"

namespace hadal::gpu::sm120 {

// E4M3, with a power of two for every 32 columns. With kLikeE2m1 those are in the order in which
// SpreadE2m1 leaves weights.
template <bool kLikeE2m1>
struct RoundToMxfp8 {
  __device__ static void Store(float (&v)[8], int lane, std::byte* target) {
    const float least_scale = WarpMax<4>(tiles::LargestMagnitude(v)) / 448;
    const uint32_t exponent = (__float_as_uint(least_scale) + 0x007fffffU) >> 23;
    const float inverse = __uint_as_float((254 - exponent) << 23);
#pragma unroll
    for (float& value : v) value *= inverse;
    if constexpr (kLikeE2m1) {
      uint32_t* words = reinterpret_cast<uint32_t*>(target) + lane / 4 * 8 + lane % 4;
      words[0] = PackE4m3(v[2], v[0], v[3], v[1]);
      words[4] = PackE4m3(v[4], v[6], v[5], v[7]);
    } else {
      reinterpret_cast<uint2*>(target)[lane] = {PackE4m3(v[0], v[1], v[2], v[3]),
                                                PackE4m3(v[4], v[5], v[6], v[7])};
    }
    if (lane % 4 == 0) target[kRowBytes + lane / 4] = static_cast<std::byte>(exponent);
  }
};

}  // namespace hadal::gpu::sm120
