// The width of Hopper's tiles (tile_order.cuh), and their outputs.
//
// Two consumer warpgroups, the block's first, multiply 64 tokens each. In a gated product the first
// half of a tile's rows is the gate and the second half the same rows of `up`, so one thread holds
// both.
#pragma once

#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/sm90/overlap.h"
#include "backend/gpu/gemm/tile_order.cuh"

namespace hadal::gpu::sm90 {

inline constexpr int kTileConsumerThreads = 2 * kWarpgroupThreads;
inline constexpr int kTileThreads = kTileConsumerThreads + kWarpgroupThreads;
inline constexpr int kWarpgroupTokens = kTileTokens / 2;
inline constexpr int kSharedLimit = 227 << 10;

// The same address of shared memory, which the assembler would otherwise work out again and again
// from a special register that is slow to read.
template <typename T>
__device__ T* Settled(T* shared) {
  return static_cast<T*>(
      __cvta_shared_to_generic(static_cast<uint32_t>(Uniform(SharedAddress(shared)))));
}

// These take the place of AdmitNextKernel() and AwaitInputs(). The third ends a kernel.
__device__ inline void AdmitBeside(const Overlap& overlap) {
  if (overlap.leads) AwaitInputs();
  AdmitNextKernel();
}
__device__ inline void AwaitBeside(const Overlap& overlap) {
  // The fence drops what earlier kernels may have left in L1.
  overlap.follows ? __threadfence() : AwaitInputs();
}
__device__ inline void AwaitOthers() {
  if (blockIdx.x == 0) AwaitInputs();
}

// Wider tiles load less for each product but fill fewer SMs.
inline int CostOfWidth(const Gemm& gemm, int token_tiles, int width, int num_sms) {
  constexpr int kFixedCost = 64;
  return CeilDiv(token_tiles * RowTiles(gemm, width), num_sms) * (width + kFixedCost);
}

// The power of two that ends soonest.
inline int ChooseWidth(const Gemm& gemm, int token_tiles, int narrowest, int num_sms) {
  const auto cost = [&](int width) { return CostOfWidth(gemm, token_tiles, width, num_sms); };
  int best = 256;
  for (int width = best / 2; width >= narrowest; width /= 2) {
    if (cost(width) < cost(best)) best = width;
  }
  return best;
}

// A consumer thread has this token of the tile, and the one 8 further.
__device__ inline int FirstTileToken() { return WarpIndex() * 16 + LaneIndex() / 4; }

// A thread's four adjacent sums in a strip, for the first or second of its tokens.
template <int kCount>
__device__ inline float4 QuadOf(const float (&sums)[kCount], int strip, int half) {
  const float* d = sums + strip * 8 + half * 2;
  return {d[0], d[1], d[4], d[5]};
}

template <int kCount>
__device__ inline void AddToQuad(float (&sums)[kCount], int strip, int half, float4 values) {
  float* d = sums + strip * 8 + half * 2;
  d[0] += values.x, d[1] += values.y, d[4] += values.z, d[5] += values.w;
}

// The same values in other registers. A wide store straight from the sums would tie each to the
// register bank of the unscaled sum that is added to it, which slows every such addition.
__device__ inline float4 Copied(float4 v) {
  return {__fadd_rn(v.x, 0), __fadd_rn(v.y, 0), __fadd_rn(v.z, 0), __fadd_rn(v.w, 0)};
}

// kFinish: the sums still need FinishSums(). kCopy: wide stores take them Copied().
// `omitted_half` may name one of the thread's two tokens.
template <bool kFinish, bool kCopy = false, int kCount>
__device__ inline void StoreTile(const Gemm& gemm, const Tile& tile, const float (&sums)[kCount],
                                 int omitted_half = -1) {
  constexpr int kStrips = 2 * kCount / kStripRows;
  const int tile_strips = gemm.gated() ? kStrips / 2 : kStrips;
  const int first_row = tile.row_tile * tile_strips * kStripRows + LaneIndex() % 4 * 4;
  const int rows = gemm.weight.rows;
  const auto quad = [&](const PackedMatrix& matrix, int strip, int half, int row) {
    const float4 values = QuadOf(sums, strip, half);
    return kFinish ? FinishSums(matrix, tile.group, row, values) : values;
  };
  const bool plain = gemm.out.dtype == DType::kBf16 && gemm.bias == nullptr && rows % 4 == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == omitted_half || FirstTileToken() + half * 8 >= tile.tokens) continue;
    const int token = tile.first_token + FirstTileToken() + half * 8;
    Bf16* out = gemm.out.Row<Bf16>(token) + tile.io_group * gemm.out_group_stride;
    if (gemm.gated()) {
#pragma unroll
      for (int strip = 0; strip < kStrips / 2; ++strip) {
        const int row = first_row + strip * kStripRows;
        if (row >= rows) break;
        StoreBf16x4(out + row,
                    SwiGlu(quad(gemm.weight, strip, half, row),
                           quad(gemm.up, strip + kStrips / 2, half, row), gemm.swiglu_limit),
                    false);
      }
    } else if (plain) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const int row = first_row + strip * kStripRows;
        if (row >= rows) break;
        StoreBf16x4(out + row, quad(gemm.weight, strip, half, row), gemm.accumulate);
      }
    } else {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const int row = first_row + strip * kStripRows;
        if (row >= rows) break;
        const float4 values = quad(gemm.weight, strip, half, row);
        StoreOutputs(gemm, token, tile.io_group, row, kCopy ? Copied(values) : values);
      }
    }
  }
}

// Starts the products of one unit's columns in E4M3, which overwrite `d`.
template <int kCount>
__device__ inline void StartFp8Unit(float (&d)[kCount], const std::byte* a, const std::byte* b) {
  const uint64_t first_a = SwizzledOperand(a);
  const uint64_t first_b = SwizzledOperand(b);
  BeginWgmma();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    WgmmaE4m3(d, first_a + 2 * step, first_b + 2 * step, step > 0);  // These count in 16 bytes.
  }
  CommitWgmma();
}

}  // namespace hadal::gpu::sm90
