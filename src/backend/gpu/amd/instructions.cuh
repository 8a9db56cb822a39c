// AMD's twins of nvidia/instructions.cuh, which says what each does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/gpu/amd/intrinsics.cuh"

namespace hadal::gpu {

// Kernels do not overlap.
__device__ inline void AwaitInputs() {}
__device__ inline void AdmitNextKernel() {}

__device__ inline uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

__device__ inline float Exp2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ inline float FastReciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

__device__ inline int4 LoadInOrder(const void* address) {
  return *static_cast<const int4*>(address);
}

__device__ inline void Prefetch(const void*) {}

__device__ inline void MmaBf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  amd::Warp::Mma<amd::MatrixType::kBf16>(d, a, b0, b1);
}

__device__ inline void MmaF16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  amd::Warp::Mma<amd::MatrixType::kF16>(d, a, b0, b1);
}

template <typename T>
__device__ inline T* DynamicShared() {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>((uintptr_t)(const __attribute__((address_space(3))) void*)pointer);
}

__device__ inline void LoadMatrices(uint32_t (&out)[4], const void* row) {
  amd::Warp::LoadMatrices(out, SharedAddress(row));
}

__device__ inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* row) {
  amd::Warp::LoadMatricesTransposed(out, SharedAddress(row));
}

__device__ inline uint32_t TransposeFragment(uint32_t fragment) {
  return amd::Warp::TransposeFragment(fragment);
}

// Copies pass through registers, and are done when they return.
__device__ inline void CopyAsync16(void* shared, const void* global, bool valid = true) {
  uint4 bytes = {0, 0, 0, 0};
  if (valid) bytes = *static_cast<const uint4*>(global);
  *static_cast<uint4*>(shared) = bytes;
}

__device__ inline uint64_t CachePolicy(bool) { return 0; }

__device__ inline void CopyAsync16With(uint64_t, void* shared, const void* global) {
  CopyAsync16(shared, global);
}

__device__ inline std::byte* HideFromAssembler(std::byte* shared) { return shared; }

__device__ inline void CopyAsync4(void* shared, const void* global) {
  *static_cast<uint32_t*>(shared) = *static_cast<const uint32_t*>(global);
}

__device__ inline void IncrementReleasing(uint32_t* counter) {
  __threadfence();
  atomicAdd(counter, 1);
}
__device__ inline uint32_t LoadAcquiring(const uint32_t* counter) {
  return __hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ inline void CommitCopies() {}

template <int kStillPending>
__device__ inline void AwaitCopies() {}

}  // namespace hadal::gpu
