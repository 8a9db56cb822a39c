// Copies and prefetches that say how L2 should treat what they read.
#pragma once

#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// Weights that are read once leave L2 first, so that activations and code stay.
__device__ inline uint64_t CachePolicy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ inline void CopyAsync16With(uint64_t policy, void* shared, const void* global) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
      "l"(global), "l"(policy)
      : "memory");
}

__device__ inline void CopyAsync4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(shared)), "l"(global)
               : "memory");
}

}  // namespace hadal::gpu
