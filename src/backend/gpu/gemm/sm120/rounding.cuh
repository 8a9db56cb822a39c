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

// The instruction for NVFP4 takes only NVFP4. So an input is the sum of two such terms, the second
// being what the first has left. That is closer than E4M3, and at twice the rate it costs the same.
// A step has 64 bytes of each term, and then eight scales of each.
struct RoundToTwoNvfp4 {
  static constexpr float kLargest = 6 * 448;

  __device__ static void Store(float (&v)[8], int lane, std::byte* target) {
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      // The least scale is E4M3's smallest number, so that it has an inverse.
      const float wanted = fmaxf(WarpMax<2>(tiles::LargestMagnitude(v)) / 6, 0x1p-9F);
      const uint32_t scale_code = PackE4m3(wanted, 0, 0, 0);
      const float scale = UnpackE4m3(scale_code).x;
      const float inverse = 1 / scale;
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // Times 2^-126, an E2M1 has the bits of a float, subnormal or not.
        const uint32_t bits = __float_as_uint(fminf(fabsf(v[i] * inverse), 6) * 0x1p-126F);
        const uint32_t magnitude = (bits + (1U << 21)) >> 22;
        const uint32_t sign = __float_as_uint(v[i]) & 0x80000000U;
        v[i] -= __uint_as_float(sign | magnitude << 22) * 0x1p126F * scale;
        word |= (sign >> 28 | magnitude) << (i % 4 * 8 + i / 4 * 4);  // Like a sub-block's word.
      }
      reinterpret_cast<uint32_t*>(target)[term * tiles::kStepLanes + lane] = word;
      if (lane % 2 == 0)
        target[kRowBytes + 8 * term + lane / 2] = static_cast<std::byte>(scale_code);
    }
  }
};

}  // namespace hadal::gpu::sm120
