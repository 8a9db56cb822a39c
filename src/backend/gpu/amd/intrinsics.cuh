// CUDA's built-in names, for the warps of warps.h. They hide HIP's own, which count 64 lanes to a
// warp, from all code in this namespace.
#pragma once

#include <type_traits>

#include "backend/gpu/amd/arithmetic.cuh"
#include "backend/gpu/amd/runtime.h"
#include "backend/gpu/amd/warps.h"

#undef __launch_bounds__
#define __launch_bounds__(threads, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, (threads) * amd::kLanesPerThread)))
#undef __grid_constant__
#define __grid_constant__
#undef threadIdx
#undef blockDim

namespace hadal::gpu {
namespace amd {

struct Cdna {
  __device__ static int Lane() { return __builtin_amdgcn_workitem_id_x() % kWavefrontLanes; }
  __device__ static uint32_t Permute(uint32_t value, int lane) {
    return __builtin_amdgcn_ds_bpermute(4 * lane, value);
  }
  __device__ static uint64_t Ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }

  template <typename T>
  __device__ static T LoadShared(uint32_t address) {
    return *(const __attribute__((address_space(3))) T*)uintptr_t{address};
  }

  template <MatrixType kType>
  __device__ static std::array<float, 4> Mfma(std::array<uint32_t, 2> a, std::array<uint32_t, 2> b,
                                              std::array<float, 4> c) {
    using Floats = float __attribute__((ext_vector_type(4)));
    using Halves = _Float16 __attribute__((ext_vector_type(4)));
    using Shorts = short __attribute__((ext_vector_type(4)));
    Floats d = std::bit_cast<Floats>(c);
    if constexpr (kType == MatrixType::kBf16) {
      d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(std::bit_cast<Shorts>(a),
                                                    std::bit_cast<Shorts>(b), d, 0, 0, 0);
    } else {
      d = __builtin_amdgcn_mfma_f32_16x16x16f16(std::bit_cast<Halves>(a), std::bit_cast<Halves>(b),
                                                d, 0, 0, 0);
    }
    return std::bit_cast<std::array<float, 4>>(d);
  }
};

using Warp = Warps<Cdna>;

// Blocks have one dimension.
struct ThreadIndex {
  __declspec(property(get = Get)) uint32_t x;
  __device__ static uint32_t Get() {
    const uint32_t warp =
        __builtin_amdgcn_readfirstlane(__builtin_amdgcn_workitem_id_x() / kWavefrontLanes);
    return warp * kWarpThreads + Warp::Thread();
  }
};

struct BlockSize {
  __declspec(property(get = Get)) uint32_t x;
  __device__ static uint32_t Get() { return __builtin_amdgcn_workgroup_size_x() / kLanesPerThread; }
};

}  // namespace amd

__device__ constexpr amd::ThreadIndex threadIdx;
__device__ constexpr amd::BlockSize blockDim;

// Barriers.

__device__ inline void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ inline bool __syncthreads_or(bool vote) {
  __shared__ bool any;
  __syncthreads();  // An earlier call may still be reading `any`.
  any = false;
  __syncthreads();
  if (vote) any = true;
  __syncthreads();
  return any;
}

__device__ inline void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ inline void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
__device__ inline void __threadfence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }

[[noreturn]] __device__ inline void __trap() { __builtin_trap(); }

__device__ inline float __fdividef(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }

// Exchanges within a warp. The mask is always kAllLanes.

template <typename T>
__device__ inline T __shfl_sync(uint32_t, T value, int lane) {
  return amd::Warp::Shuffle(value, lane);
}
template <typename T>
__device__ inline T __shfl_xor_sync(uint32_t, T value, int step) {
  return amd::Warp::Shuffle(value, amd::Warp::Thread() ^ step);
}
template <typename T>
__device__ inline T __shfl_up_sync(uint32_t, T value, int step) {
  const int thread = amd::Warp::Thread();
  return amd::Warp::Shuffle(value, thread < step ? thread : thread - step);
}

__device__ inline uint32_t __ballot_sync(uint32_t, bool vote) { return amd::Warp::Ballot(vote); }
__device__ inline bool __any_sync(uint32_t, bool vote) { return amd::Cdna::Ballot(vote) != 0; }

template <typename T, typename Combine>
__device__ inline T ReduceWarp(T value, Combine combine) {
  for (int step = 1; step < amd::kWarpThreads; step *= 2) {
    value = combine(value, __shfl_xor_sync(0, value, step));
  }
  return value;
}
template <typename T>
__device__ inline T __reduce_min_sync(uint32_t, T value) {
  return ReduceWarp(value, [](T a, T b) { return min(a, b); });
}
template <typename T>
__device__ inline T __reduce_max_sync(uint32_t, T value) {
  return ReduceWarp(value, [](T a, T b) { return max(a, b); });
}
__device__ inline uint32_t __reduce_add_sync(uint32_t, uint32_t value) {
  return ReduceWarp(value, [](uint32_t a, uint32_t b) { return a + b; });
}
__device__ inline uint32_t __reduce_or_sync(uint32_t, uint32_t value) {
  return ReduceWarp(value, [](uint32_t a, uint32_t b) { return a | b; });
}

// Memory.

// Kernels do not overlap here, and the fence in ArrivesLast() empties the caches that could be
// stale, so a plain load sees what other blocks wrote.
template <typename T>
__device__ inline T __ldcg(const T* address) {
  return *address;
}

// For what the host has written.
__device__ inline uint4 __ldcv(const uint4* address) {
  const auto* words = reinterpret_cast<const volatile uint32_t*>(address);
  return {words[0], words[1], words[2], words[3]};
}

__device__ inline size_t __cvta_generic_to_global(const void* pointer) {
  return reinterpret_cast<size_t>(pointer);
}
__device__ inline void* __cvta_global_to_generic(size_t address) {
  return (void*)(__attribute__((address_space(1))) void*)address;
}

template <typename T>
__device__ inline T atomicAdd(T* address, std::type_identity_t<T> value) {
  return amd::Warp::Once([&] {
    return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  });
}

__device__ inline uint32_t atomicInc(uint32_t* address, uint32_t limit) {
  return amd::Warp::Once(
      [&] { return __builtin_amdgcn_atomic_inc32(address, limit, __ATOMIC_RELAXED, "agent"); });
}

// HIP's versions of these would compile, and be wrong. Give one a twin above before using it.
#pragma clang poison atomicAnd atomicCAS atomicDec atomicExch atomicMax atomicMin atomicOr
#pragma clang poison atomicSub atomicXor warpSize __activemask __all_sync __match_any_sync
#pragma clang poison __shfl_down_sync __syncthreads_and __syncthreads_count

}  // namespace hadal::gpu
