// CUDA's built-in names, for the threads of threads.h. Add one here when a kernel needs it.
#pragma once

#include <bit>
#include <chrono>
#include <cmath>
#include <functional>
#include <numbers>
#include <thread>
#include <type_traits>
#include <utility>

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ __attribute__((section("hadal_shared"), loader_uninitialized)) static

#include "backend/gpu/amd/arithmetic.cuh"
#include "backend/gpu/emulated/threads.h"

namespace hadal::gpu {

inline constexpr const dim3& threadIdx = emulated::position.thread;
inline constexpr const dim3& blockIdx = emulated::position.block;
inline constexpr const dim3& blockDim = emulated::position.block_size;
inline constexpr const dim3& gridDim = emulated::position.grid_size;

// The caller's line, as a last parameter.
#define HADAL_SITE emulated::Site site = emulated::Site::current()

// Barriers.

inline void __syncthreads(HADAL_SITE) { emulated::MeetBlock(false, site); }
inline bool __syncthreads_or(bool vote, HADAL_SITE) { return emulated::MeetBlock(vote, site); }
inline void __syncwarp(HADAL_SITE) {
  emulated::MeetWarp(nullptr, [](void* const*) {}, site);
}
inline void __threadfence() {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
[[noreturn]] inline void __trap(HADAL_SITE) { emulated::Fault("a trap", site); }

// Kernels read the clock only while they wait for the host.
inline int64_t clock64() {
  std::this_thread::sleep_for(std::chrono::microseconds(20));
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Exchanges within a warp. The mask is always kAllLanes.

template <typename T>
T __shfl_sync(uint32_t, T value, int lane, HADAL_SITE) {
  struct Slot {
    T given;
    int lane;
    T taken;
  } slot = {value, lane & (emulated::kLanes - 1)};
  const auto finish = [](void* const* slots) {
    for (int i = 0; i < emulated::kLanes; ++i) {
      Slot& own = *static_cast<Slot*>(slots[i]);
      own.taken = static_cast<Slot*>(slots[own.lane])->given;
    }
  };
  emulated::MeetWarp(&slot, finish, site);
  return slot.taken;
}
template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int step, HADAL_SITE) {
  return __shfl_sync(mask, value, threadIdx.x ^ step, site);
}
template <typename T>
T __shfl_up_sync(uint32_t mask, T value, int step, HADAL_SITE) {
  const int lane = threadIdx.x % emulated::kLanes;
  return __shfl_sync(mask, value, lane < step ? lane : lane - step, site);
}

template <typename T, typename Combine>
T ReduceWarp(T value, Combine, emulated::Site site) {
  const auto finish = [](void* const* slots) {
    T total = *static_cast<T*>(slots[0]);
    for (int i = 1; i < emulated::kLanes; ++i) total = Combine()(total, *static_cast<T*>(slots[i]));
    for (int i = 0; i < emulated::kLanes; ++i) *static_cast<T*>(slots[i]) = total;
  };
  emulated::MeetWarp(&value, finish, site);
  return value;
}
template <typename T>
T __reduce_min_sync(uint32_t, T value, HADAL_SITE) {
  return ReduceWarp(value, [](T a, T b) { return min(a, b); }, site);
}
template <typename T>
T __reduce_max_sync(uint32_t, T value, HADAL_SITE) {
  return ReduceWarp(value, [](T a, T b) { return max(a, b); }, site);
}
inline uint32_t __reduce_add_sync(uint32_t, uint32_t value, HADAL_SITE) {
  return ReduceWarp(value, std::plus(), site);
}
inline uint32_t __reduce_or_sync(uint32_t, uint32_t value, HADAL_SITE) {
  return ReduceWarp(value, std::bit_or(), site);
}
inline uint32_t __ballot_sync(uint32_t mask, bool vote, HADAL_SITE) {
  return __reduce_or_sync(mask, uint32_t{vote} << threadIdx.x % emulated::kLanes, site);
}
inline bool __any_sync(uint32_t mask, bool vote, HADAL_SITE) {
  return __ballot_sync(mask, vote, site) != 0;
}

// Arithmetic. The fast approximations are exact here.

inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
using std::isfinite;
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fsqrt_rn(float value) { return sqrtf(value); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __expf(float value) { return expf(value); }
inline float __log2f(float value) { return log2f(value); }
inline void sincospif(float halves, float* sine, float* cosine) {
  *sine = std::sin(halves * std::numbers::pi);
  *cosine = std::cos(halves * std::numbers::pi);
}
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
}

// Memory.

template <typename T>
T __ldcg(const T* address) {
  return *address;
}
inline uint4 __ldcv(const uint4* address) { return *address; }
inline size_t __cvta_generic_to_global(const void* pointer) {
  return reinterpret_cast<size_t>(pointer);
}
inline void* __cvta_global_to_generic(size_t address) { return reinterpret_cast<void*>(address); }

template <typename T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}
inline uint32_t atomicInc(uint32_t* address, uint32_t limit) {
  return std::exchange(*address, *address >= limit ? 0 : *address + 1);
}

}  // namespace hadal::gpu
