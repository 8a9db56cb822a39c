// The instructions of portable kernels that CUDA has no function for, from sm_80 on. Kernels get
// them through core/device.cuh. Each needs a twin in amd/ and in emulated/.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

namespace hadal::gpu {

// A kernel starts while earlier ones still run. Every thread of every kernel calls this before it
// returns, writes to global memory, or reads anything from it but weights or the ignored inputs of
// a rehearsal. What earlier kernels wrote must not be read through __restrict__ or __ldg, since
// such loads may move above the wait.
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

__device__ inline uint32_t PackBf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// Two products of BF16. They must be exact, as they are when `b` holds powers of two.
__device__ inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(a),
                                         reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

// a * b + c for two BF16, rounded once. Subnormal numbers count.
__device__ inline uint32_t MultiplyAddBf16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// __byte_perm without its masking: each of the selector's low four nibbles must be below 8.
__device__ inline uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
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

// The same two bytes as F16, with their own values.
template <int kPair>
__device__ inline uint32_t E4m3ToF16(uint32_t word) {
#if __CUDA_ARCH__ >= 890
  // With a shift in place of this move, the assembler would spend an instruction on it.
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(halves[kPair], __NV_E4M3);
#else
  const uint32_t bits = WidenE4m3<kPair>(word);
  const uint32_t tiny = (bits & 0x80008000U) | (bits << 3 & 0x3f803f80U);
  const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(tiny), __float2half2_rn(256));
#endif
  return reinterpret_cast<const uint32_t&>(pair);
}

// The low two bytes of `bits`.
__device__ inline float2 UnpackE4m3(uint32_t bits) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits & 0xffff, __NV_E4M3));
}

// Adds four BF16 to those at `target`, which no other thread changes.
__device__ inline void AddBf16x4(__nv_bfloat16* target, uint2 packed) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(target), "r"(packed.x),
               "r"(packed.y));
#else
  auto* pairs = reinterpret_cast<__nv_bfloat162*>(target);
  atomicAdd(pairs, reinterpret_cast<const __nv_bfloat162&>(packed.x));
  atomicAdd(pairs + 1, reinterpret_cast<const __nv_bfloat162&>(packed.y));
#endif
}

__device__ inline float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Sixteen bytes from L2. Unlike __ldcg, the load stays behind an AwaitInputs() in a branch.
__device__ inline int4 LoadInOrder(const void* address) {
  int4 value;
  asm volatile("ld.global.cg.v4.s32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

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

// The block's LaunchShape::shared_bytes.
template <typename T>
__device__ inline T* DynamicShared() {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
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

// An 8 x 8 matrix of 16-bit values, of which lane 4r + t holds row r at columns 2t and 2t + 1.
__device__ inline uint32_t TransposeFragment(uint32_t fragment) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(fragment));
  return transposed;
}

// Starts a copy of 16 bytes to shared memory, or writes zeros there if not `valid`.
__device__ inline void CopyAsync16(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// Weights that are read once leave L2 first, so that activations and code stay.
__device__ inline uint64_t CachePolicy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// If the assembler of CUDA 13.0 sees that part of the target is the same in all lanes, it may make
// an illegal instruction of this; scripts/check-chips.sh looks for those. For chips after Hopper it
// often does, so they go without the policy.
__device__ inline void CopyAsync16With(uint64_t policy, void* shared, const void* global) {
#if __CUDA_ARCH__ > 900
  CopyAsync16(shared, global);
#else
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
      "l"(global), "l"(policy)
      : "memory");
#endif
}

// Returns `shared`, as a safe target for CopyAsync16With(). Whole warps call it.
__device__ inline std::byte* HideFromAssembler(std::byte* shared) {
  return static_cast<std::byte*>(
      __cvta_shared_to_generic(__shfl_sync(0xffffffffU, SharedAddress(shared), threadIdx.x)));
}

__device__ inline void CopyAsync4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(shared)), "l"(global)
               : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ inline void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// Whoever acquires the new value sees what this thread wrote, or has seen, before.
__device__ inline void IncrementReleasing(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
__device__ inline uint32_t LoadAcquiring(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

}  // namespace hadal::gpu
