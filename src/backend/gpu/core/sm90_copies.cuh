// More of Hopper's asynchronous copies.
#pragma once

#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/core/tensor_map.h"

namespace hadal::gpu::sm90 {

// Copies the box at (row, column) and counts its bytes on `barrier`. `map` is a __grid_constant__.
__device__ inline void CopyBox(void* shared, const CUtensorMap& map, int row, int column,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%2, %3}], [%4];" ::"r"(SharedAddress(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

// This thread arrives at `barrier` once its CopyAsync16 calls so far have landed.
__device__ inline void ArriveAfterCopies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// Asks for a multiple of 16 bytes, from a 16-byte boundary, to be brought into L2.
__device__ inline void PrefetchBulk(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

}  // namespace hadal::gpu::sm90
