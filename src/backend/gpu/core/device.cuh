// What portable kernels need from the chip: waves, BF16 packing, matrix instructions and ordering.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "base/portable.h"

namespace hadal::gpu {

using Bf16 = __nv_bfloat16;

inline constexpr int kWaveSize = 32;
inline constexpr uint32_t kAllLanes = 0xffffffffU;
inline constexpr float kInfinity = __builtin_huge_valf();

__device__ inline int LaneIndex() { return threadIdx.x % kWaveSize; }
__device__ inline int WaveIndex() { return threadIdx.x / kWaveSize; }

// A kernel starts while earlier ones still run. Every thread of every kernel calls this before it
// returns, writes to global memory, or reads anything from it but weights. What earlier kernels
// wrote must not be read through __restrict__ or __ldg, since such loads may move above the wait.
__device__ inline void AwaitInputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel take free room and fetch its weights, once every block has called this.
__device__ inline void AdmitNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The opening of a kernel that has no weights to fetch first.
__device__ inline void BeginKernel() {
  AdmitNextKernel();
  AwaitInputs();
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

// Reductions over each aligned run of kLanes lanes; all lanes of the wave take part.
template <int kLanes = kWaveSize, typename T>
__device__ inline T WaveSum(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kLanes = kWaveSize, typename T>
__device__ inline T WaveMax(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The sum over a one-dimensional block, in every thread.
__device__ inline float BlockSum(float value) {
  __shared__ float partial[kWaveSize];
  value = WaveSum(value);
  __syncthreads();  // An earlier call may still be reading `partial`.
  if (LaneIndex() == 0) partial[WaveIndex()] = value;
  __syncthreads();
  return WaveSum(LaneIndex() < blockDim.x / kWaveSize ? partial[LaneIndex()] : 0.0F);
}

__device__ inline uint32_t PackBf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float2 UnpackBf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

__device__ inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(a),
                                         reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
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

// Four floats to E4M3, the first in the lowest byte. Saturates.
__device__ inline uint32_t PackE4m3(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

// Bytes 2 * kPair and 2 * kPair + 1 of `word`, E4M3, as two BF16 that are 2^120 times too small.
// One MultiplyBf16 then corrects that and applies a power-of-two scale.
template <int kPair>
__device__ inline uint32_t WidenE4m3(uint32_t word) {
  uint32_t extended;  // Each byte, sign-extended to 16 bits.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "n"(kPair == 0 ? 0x9180 : 0xb3a2));
  return extended << 4 & 0x87f087f0U;
}
inline constexpr uint32_t kE4m3Correction = 0x7b807b80U;  // 2^120, twice.

// d += a * b on tensor cores: 16 x 16 times 16 x 8. With g = lane / 4 and t = lane % 4, `a` holds
// rows {g, g + 8, g, g + 8} at columns {2t, 2t, 2t + 8, 2t + 8} and the next; b0 and b1 hold column
// g at rows 2t and 2t + 8 and the next; `d` holds rows {g, g, g + 8, g + 8} at {2t, 2t + 1}.
__device__ inline void MmaBf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void MmaF16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r points at row r of matrix i.
__device__ inline void LoadMatrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(row))
               : "memory");
}

__device__ inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// Starts a copy of 16 bytes to shared memory, or writes zeros there if not `valid`.
__device__ inline void CopyAsync16(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ inline void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

}  // namespace hadal::gpu
