// Transposes a matrix fragment without a trip through shared memory.
#pragma once

#include <cstdint>

namespace hadal::gpu {

// An 8 x 8 matrix of 16-bit values, of which lane 4r + t holds row r at columns 2t and 2t + 1.
__device__ inline uint32_t TransposeFragment(uint32_t fragment) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(fragment));
  return transposed;
}

}  // namespace hadal::gpu
