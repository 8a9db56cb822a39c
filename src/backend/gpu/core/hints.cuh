// Instructions that change only how fast a kernel is, or its last bit.
#pragma once

namespace hadal::gpu {

// Starts bringing the bytes around `address` into L2. That is safe while they are still being
// written, so it may precede AwaitInputs().
__device__ inline void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// 1 / value in one instruction, for a normal number.
__device__ inline float FastReciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace hadal::gpu
