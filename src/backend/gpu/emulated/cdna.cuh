// A wavefront of AMD's, made of two warps: the `Chip` of amd/waves.h.
#pragma once

#include "backend/gpu/amd/waves.h"
#include "backend/gpu/core/device.cuh"

namespace hadal::gpu::emulated {

struct Cdna {
  __device__ static int Lane() { return threadIdx.x % amd::kWavefrontLanes; }

  // The whole block calls it together. Lane 16 * (k / 4) + i has a[i][k] and b[k][i], and lane
  // 16 * (i / 4) + j has c[i][j].
  template <amd::MatrixType kType>
  __device__ static std::array<float, 4> Mfma(std::array<uint32_t, 2> a, std::array<uint32_t, 2> b,
                                              std::array<float, 4> c) {
    __shared__ uint16_t posted[512][2][4];
    __syncthreads();
    memcpy(posted[threadIdx.x][0], &a, sizeof(a));
    memcpy(posted[threadIdx.x][1], &b, sizeof(b));
    __syncthreads();
    const auto at = [](int operand, int index, int k) {
      const uint16_t bits = posted[threadIdx.x - Lane() + k / 4 * 16 + index][operand][k % 4];
      return kType == amd::MatrixType::kBf16 ? UnpackBf16(bits).x
                                             : __half2float(__ushort_as_half(bits));
    };
#pragma unroll 1
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 4; ++i) c[i] += at(0, Lane() / 16 * 4 + i, k) * at(1, Lane() % 16, k);
    }
    return c;
  }
};

}  // namespace hadal::gpu::emulated
