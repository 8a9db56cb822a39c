// The conversions of portable kernels, in plain C++. The emulated GPU uses them too.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "backend/gpu/amd/numbers.h"
#include "backend/gpu/core/runtime.h"

namespace hadal::gpu {

// HIP's min and max narrow arguments of mixed types to int.

template <typename A, typename B>
__device__ inline auto min(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return __builtin_elementwise_min(static_cast<Common>(a), static_cast<Common>(b));
}

template <typename A, typename B>
__device__ inline auto max(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return __builtin_elementwise_max(static_cast<Common>(a), static_cast<Common>(b));
}

// These saturate, and take NaN to 0.
__device__ inline uint32_t __float2uint_rz(float value) {
  return value >= 0x1p32F ? UINT32_MAX : value > 0 ? static_cast<uint32_t>(value) : 0;
}
__device__ inline uint32_t __float2uint_rn(float value) { return __float2uint_rz(rintf(value)); }

using __half = _Float16;
using __half2 = _Float16 __attribute__((ext_vector_type(2)));
__device__ inline __half __ushort_as_half(uint16_t bits) {
  return __builtin_bit_cast(__half, bits);
}
__device__ inline float __half2float(__half value) { return value; }
__device__ inline __half2 __floats2half2_rn(float low, float high) {
  return {static_cast<__half>(low), static_cast<__half>(high)};
}
__device__ inline float __bfloat162float(Bf16 value) { return amd::LowBf16(value.bits); }
__device__ inline Bf16 __float2bfloat16(float value) {
  return {static_cast<uint16_t>(amd::RoundToBf16(value))};
}

__device__ inline uint32_t PackBf16(float low, float high) {
  return amd::RoundToBf16(low) | amd::RoundToBf16(high) << 16;
}

__device__ inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  return amd::MultiplyExactly(a, b);
}

__device__ inline uint32_t MultiplyAddBf16(uint32_t a, uint32_t b, uint32_t c) {
  return PackBf16(amd::LowBf16(a) * amd::LowBf16(b) + amd::LowBf16(c),
                  amd::HighBf16(a) * amd::HighBf16(b) + amd::HighBf16(c));
}

__device__ inline uint32_t PackE4m3(float a, float b, float c, float d) {
  return amd::RoundToE4m3(a) | amd::RoundToE4m3(b) << 8 | amd::RoundToE4m3(c) << 16 |
         amd::RoundToE4m3(d) << 24;
}

template <int kPair>
__device__ inline uint32_t WidenE4m3(uint32_t word) {
  const uint32_t pair = word >> 16 * kPair;
  return amd::PlaceE4m3((pair & 0xff) | (pair & 0xff00) << 8);
}

__device__ inline float2 UnpackE4m3(uint32_t bits) {
  const uint32_t pair = WidenE4m3<0>(bits);
  return {amd::LowBf16(pair) * 0x1p120F, amd::HighBf16(pair) * 0x1p120F};
}

template <int kPair>
__device__ inline uint32_t E4m3ToF16(uint32_t word) {
  const float2 values = UnpackE4m3(word >> 16 * kPair);
  const __half2 pair = __floats2half2_rn(values.x, values.y);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline void AddBf16x4(Bf16* target, uint2 packed) {
  const auto add = [](uint32_t a, uint32_t b) {
    return PackBf16(amd::LowBf16(a) + amd::LowBf16(b), amd::HighBf16(a) + amd::HighBf16(b));
  };
  uint2& stored = *reinterpret_cast<uint2*>(target);
  stored = {add(stored.x, packed.x), add(stored.y, packed.y)};
}

}  // namespace hadal::gpu
