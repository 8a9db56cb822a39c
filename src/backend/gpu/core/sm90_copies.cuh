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

// `policy` is a CachePolicy(), here and below.
__device__ inline void CopyBoxWith(uint64_t policy, void* shared, const CUtensorMap& map, int row,
                                   int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(SharedAddress(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// Likewise from one group of a map of MapLargeBoxes.
__device__ inline void CopyGroupBoxWith(uint64_t policy, void* shared, const CUtensorMap& map,
                                        int group, int row, int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(group), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// The same box arrives at the same place in both blocks of a pair, and counts on both barriers.
__device__ inline void CopyGroupBoxToPair(void* shared, const CUtensorMap& map, int group, int row,
                                          int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(group), "r"(barrier.address()), "h"(uint16_t{3})
      : "memory");
}

__device__ inline void CopyBulkToPair(void* shared, const void* global, uint32_t bytes,
                                      Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1], %2, [%3], %4;" ::"r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address()), "h"(uint16_t{3})
      : "memory");
}

__device__ inline void CopyBulkWith(uint64_t policy, void* shared, const void* global,
                                    uint32_t bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1], %2, [%3], %4;" ::"r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// Writes a box to the tensor, or adds it there, as one group of stores.
__device__ inline void StoreBox(const CUtensorMap& map, int row, int column, const void* shared,
                                bool accumulate) {
  if (accumulate) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
            "l"(&map),
        "r"(column), "r"(row), "r"(SharedAddress(shared))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
        "r"(column), "r"(row), "r"(SharedAddress(shared))
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until all but this thread's latest StoreBox calls have read their shared memory.
template <int kStillPending>
__device__ inline void AwaitStoreSources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kStillPending) : "memory");
}

// Asks for a multiple of 16 bytes, from a 16-byte boundary, to be brought into L2.
__device__ inline void PrefetchBulk(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

}  // namespace hadal::gpu::sm90
