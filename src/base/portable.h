// Integer helpers that host code and GPU kernels share.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define HADAL_HOST_DEVICE __host__ __device__
#else
#define HADAL_HOST_DEVICE
#endif

// For the small steps of an inner loop, whose arrays must stay in registers.
#define HADAL_INLINE inline __attribute__((always_inline))

#if defined(__CUDA_ARCH__) || defined(__clang__)
#define HADAL_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define HADAL_UNROLL
#else
#define HADAL_UNROLL _Pragma("GCC unroll 16")
#endif

namespace hadal {

template <typename T, typename U>
HADAL_HOST_DEVICE constexpr T CeilDiv(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T, typename U>
HADAL_HOST_DEVICE constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// SplitMix64's output function: a counter in, 64 well-mixed bits out.
HADAL_HOST_DEVICE constexpr uint64_t MixBits(uint64_t x) {
  x += 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace hadal
