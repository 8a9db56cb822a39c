// Hopper's clusters: blocks that run together and reach each other's shared memory.
#pragma once

#include "backend/gpu/core/sm90.cuh"

namespace hadal::gpu::sm90 {

// A barrier of all the cluster's threads, in two halves. It orders their memory accesses, and a
// block must have arrived once before another touches its shared memory.
__device__ inline void ArriveInCluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void AwaitCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Where the block of this rank has what this one has at `address`.
__device__ inline uint32_t AddressIn(int rank, uint32_t address) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ inline void ArriveIn(int rank, Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(AddressIn(rank, barrier.address()))
      : "memory");
}

__device__ inline void StoreIn(int rank, float* shared, float2 values) {
  asm volatile(
      "st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(AddressIn(rank, SharedAddress(shared))),
      "f"(values.x), "f"(values.y)
      : "memory");
}

}  // namespace hadal::gpu::sm90
