// What a kernel may learn about its batch before AwaitInputs().
//
// A Batch's arrays are written only by copies and by BuildRows, and no later kernel starts before
// those have ended. So a kernel can find its work and prefetch while the kernels ahead still run.
#pragma once

#include <cstdint>

#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// Reads a slot, position or offset, past an L1 that may still hold those of the step before.
__device__ inline int32_t LoadBatchValue(const int32_t* address) { return __ldcg(address); }

}  // namespace hadal::gpu
