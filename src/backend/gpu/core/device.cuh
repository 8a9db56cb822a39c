// The portability header: all that a portable kernel may ask of the chip. Kernels are written in
// CUDA's words. nvidia/instructions.cuh describes each named instruction, and amd/ and emulated/
// have its twins.
#pragma once

#include <cstdint>

#include "backend/gpu/core/runtime.h"
#include "base/portable.h"

#ifdef HADAL_HIP
#include "backend/gpu/amd/instructions.cuh"
#elif defined(HADAL_EMULATED)
#include "backend/gpu/emulated/instructions.cuh"
#else
#include "backend/gpu/nvidia/instructions.cuh"
#endif

namespace hadal::gpu {

inline constexpr int kWarpSize = 32;  // On AMD too: see amd/warps.h.
inline constexpr uint32_t kAllLanes = 0xffffffffU;
inline constexpr float kInfinity = __builtin_huge_valf();

__device__ inline int LaneIndex() { return threadIdx.x % kWarpSize; }
__device__ inline int WarpIndex() { return threadIdx.x / kWarpSize; }

// The opening of a kernel that has no weights to fetch first.
__device__ inline void BeginKernel() {
  AdmitNextKernel();
  AwaitInputs();
}

// Calls AwaitInputs() and then `body(true)`. A short kernel's time goes mostly to fetching its own
// instructions and addresses. With `rehearses` it does that beforehand, in a call of `body(false)`,
// which may read any bits as inputs and must change nothing.
template <typename Body>
__device__ HADAL_INLINE void AwaitInputsAndRun(bool rehearses, Body body) {
#pragma unroll 1
  for (int live = rehearses ? 0 : 1; live < 2; ++live) {
    if (live != 0) AwaitInputs();
    body(live != 0);
  }
}

// True in the last of `blocks` blocks to arrive, which then sees what the others wrote (through
// __ldcg). `counter` is one of Stream::counters(). All threads of the block call this.
__device__ inline bool ArrivesLast(int32_t* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(reinterpret_cast<unsigned*>(counter), blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Reductions over each aligned run of kLanes lanes; all lanes of the warp take part.
template <int kLanes = kWarpSize, typename T>
__device__ inline T WarpSum(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kLanes = kWarpSize, typename T>
__device__ inline T WarpMax(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The sum over a one-dimensional block, in every thread.
__device__ inline float BlockSum(float value) {
  __shared__ float partial[kWarpSize];
  value = WarpSum(value);
  __syncthreads();  // An earlier call may still be reading `partial`.
  if (LaneIndex() == 0) partial[WarpIndex()] = value;
  __syncthreads();
  return WarpSum(LaneIndex() < blockDim.x / kWarpSize ? partial[LaneIndex()] : 0.0F);
}

__device__ inline float2 UnpackBf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

__device__ inline void Unpack8(uint4 packed, float (&values)[8]) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = UnpackBf16(words[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ inline uint4 Pack8(const float (&v)[8]) {
  return {PackBf16(v[0], v[1]), PackBf16(v[2], v[3]), PackBf16(v[4], v[5]), PackBf16(v[6], v[7])};
}

// Eight values at a 16-byte boundary.
__device__ inline void Load8(const Bf16* source, float (&values)[8]) {
  Unpack8(*reinterpret_cast<const uint4*>(source), values);
}
__device__ inline void Load8(const float* source, float (&values)[8]) {
  const float4 a = reinterpret_cast<const float4*>(source)[0];
  const float4 b = reinterpret_cast<const float4*>(source)[1];
  values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
  values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
}
__device__ inline void Store8(Bf16* destination, const float (&values)[8]) {
  *reinterpret_cast<uint4*>(destination) = Pack8(values);
}

inline constexpr uint32_t kE4m3Correction = 0x7b807b80U;  // 2^120, twice: see WidenE4m3().

}  // namespace hadal::gpu
