// The block-scaled matrix instruction of sm_120 and sm_121, and its emulation for Hopper.
//
// The layout is that of "Block Scaling for mma.sync" in the PTX manual, and of CUTLASS's traits for
// these chips. With g = lane / 4 and t = lane % 4, and n values in a register:
//   a        rows {g, g + 8, g, g + 8}, at columns nt to nt + n - 1 and then 4n further
//   b0, b1   column g, at the same rows of the sum; the first value is in the lowest bits
//   d        as for MmaBf16
//   scales   lane 4g has those of a's row g and b's column g, and lane 4g + 1 those of row g + 8
#pragma once

#include "backend/gpu/core/device.cuh"

namespace hadal::gpu::sm120 {

enum class Operands {
  // 32 terms, with b in E4M3. The scales are UE8M0, in the byte that the instruction names.
  kE4m3,
  kE2m1,  // Each value of `a` is in bits 5 to 2 of a byte.
  // 64 terms of E2M1 by E2M1. Byte i of the scales is the unsigned E4M3 of terms 16i to 16i + 15.
  kNvfp4,
};

#if __CUDA_ARCH__ < 1200
__device__ inline float E2m1Value(uint32_t code) {
  return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
}

// A scaled value is exact in BF16. It is not inlined, so that Hopper's build stays quick.
static __device__ __noinline__ float4 EmulateMma(Operands operands, int byte, float4 sums, uint4 a,
                                                 uint2 b, uint32_t a_scales, uint32_t b_scales) {
  const int quad = LaneIndex() / 4 * 4;
  const uint32_t upper_scales = __shfl_sync(kAllLanes, a_scales, quad);
  const uint32_t lower_scales = __shfl_sync(kAllLanes, a_scales, quad + 1);
  const uint32_t column_scales = __shfl_sync(kAllLanes, b_scales, quad);
  const bool nibbles = operands == Operands::kNvfp4;
  float d[4] = {sums.x, sums.y, sums.z, sums.w};
  for (int pair = 0; pair < (nibbles ? 4 : 2); ++pair) {
    // Two values of a register of the first or second half of the terms.
    const auto widen = [&](uint32_t word, int half, uint32_t scales, bool padded) {
      const uint32_t bits = word >> pair * (nibbles ? 8 : 16);
      const float2 values = nibbles  ? float2{E2m1Value(bits), E2m1Value(bits >> 4)}
                            : padded ? float2{E2m1Value(bits >> 2), E2m1Value(bits >> 10)}
                                     : UnpackE4m3(bits);
      const float scale = nibbles
                              ? UnpackE4m3(scales >> 8 * (2 * half + LaneIndex() % 4 / 2) & 127).x
                              : ldexpf(1, static_cast<int>(scales >> 8 * byte & 255) - 127);
      return PackBf16(values.x * scale, values.y * scale);
    };
    const bool padded = operands == Operands::kE2m1;
    const uint32_t wide[4] = {
        widen(a.x, 0, upper_scales, padded), widen(a.y, 0, lower_scales, padded),
        widen(a.z, 1, upper_scales, padded), widen(a.w, 1, lower_scales, padded)};
    MmaBf16(d, wide, widen(b.x, 0, column_scales, false), widen(b.y, 1, column_scales, false));
  }
  return {d[0], d[1], d[2], d[3]};
}
#endif

#define HADAL_BLOCK_SCALED_MMA(form)                                                         \
  asm("mma.sync.aligned." form                                                               \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {%12, 0}, %11, {%12, 0};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales),         \
        "r"(b_scales), "n"(kByte))

// d += (a * its scales) * (b * its scales), for 16 rows by 8 columns.
template <Operands kOperands, int kByte = 0>
__device__ HADAL_INLINE void MmaBlockScaled(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                            uint32_t b1, uint32_t a_scales, uint32_t b_scales) {
#if __CUDA_ARCH__ < 1200
  const float4 sums = EmulateMma(kOperands, kByte, {d[0], d[1], d[2], d[3]},
                                 {a[0], a[1], a[2], a[3]}, {b0, b1}, a_scales, b_scales);
  d[0] = sums.x, d[1] = sums.y, d[2] = sums.z, d[3] = sums.w;
#else
  if constexpr (kOperands == Operands::kE4m3) {
    HADAL_BLOCK_SCALED_MMA(
        "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0");
  } else if constexpr (kOperands == Operands::kE2m1) {
    HADAL_BLOCK_SCALED_MMA(
        "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0");
  } else {
    HADAL_BLOCK_SCALED_MMA(
        "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
  }
#endif
}

#undef HADAL_BLOCK_SCALED_MMA

}  // namespace hadal::gpu::sm120
