// Hopper's clusters: blocks that run together and reach each other's shared memory.
#pragma once

#include "backend/gpu/core/sm90.cuh"

namespace hadal::gpu::sm90 {

// A barrier of all the cluster's threads, in two halves. A block must have arrived once before
// another touches its shared memory. It orders nothing but Barrier::Init(): a full fence is slow.
__device__ inline void ArriveInCluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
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

// These count their bytes on that block's `barrier`. The cluster must have several blocks.
__device__ inline void SendTo(int rank, float* shared, float2 values, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(AddressIn(rank, SharedAddress(shared))),
      "f"(values.x), "f"(values.y), "r"(AddressIn(rank, barrier.address()))
      : "memory");
}
__device__ inline void SendTo(int rank, float4* shared, float4 values, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(AddressIn(rank, SharedAddress(shared))),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
      "r"(AddressIn(rank, barrier.address()))
      : "memory");
}

}  // namespace hadal::gpu::sm90
