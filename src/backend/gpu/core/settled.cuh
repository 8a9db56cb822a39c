// What a kernel may learn about its batch before AwaitInputs().
//
// A Batch's arrays are written only by copies and by BuildRows, and no later kernel starts before
// those have ended. So a kernel can find its work and prefetch while the kernels ahead still run.
#pragma once

#include <cstdint>

namespace hadal::gpu {

// Reads a slot, position or offset, past an L1 that may still hold those of the step before.
__device__ inline int32_t LoadSettled(const int32_t* address) { return __ldcg(address); }

// Brings the 32 bytes around `address` into L2. That is safe while they are still being written.
__device__ inline void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace hadal::gpu
