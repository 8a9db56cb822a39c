// The steps of mHC that its kernels share.
#pragma once

#include "backend/batch.h"
#include "backend/dense_ops.h"
#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

inline constexpr int kFnRows = kStreams + kHyperMixWidth;

// A warp's 32 columns of `fn` in each stream, as A operands. Each value is split into two BF16,
// which keeps 16 bits of it: rows g and g + 8 of an operand are the two parts of one row.
class FnSlice {
 public:
  static constexpr int kTiles = kFnRows / 8;

  // `column` is the first of this lane's eight.
  __device__ FnSlice(const HyperConnectArgs& args, int width, int column) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = 8 * tile + LaneIndex() / 4;
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        float values[8] = {};
        if (row < args.fn_rows && column < width) {
          Load8(args.fn + (row * kStreams + stream) * width + column, values);
        }
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          uint32_t* parts = &operands_[tile][stream][pair / 2][pair % 2 * 2];
          parts[0] = PackBf16(values[2 * pair], values[2 * pair + 1]);
          const float2 high = UnpackBf16(parts[0]);
          parts[1] = PackBf16(values[2 * pair] - high.x, values[2 * pair + 1] - high.y);
        }
      }
    }
  }

  // Lane 4g + t brings token g. Writes the projections of all tokens to sums[token].
  template <int kWidth>
  __device__ void Project(const uint4 (&x)[kStreams], float (*sums)[kWidth]) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float d[4] = {};
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        MmaBf16(d, operands_[tile][stream][0], x[stream].x, x[stream].y);
        MmaBf16(d, operands_[tile][stream][1], x[stream].z, x[stream].w);
      }
      const int row = 8 * tile + LaneIndex() / 4;
      const int token = LaneIndex() % 4 * 2;
      sums[token][row] = d[0] + d[2];
      sums[token + 1][row] = d[1] + d[3];
    }
  }

 private:
  uint32_t operands_[kTiles][kStreams][2][4];
};

// hc_post on eight columns of a token's streams.
__device__ inline void MixStreams(const float* mix, const Bf16* sublayer_out,
                                  uint4 (&x)[kStreams]) {
  const uint4 y = *reinterpret_cast<const uint4*>(sublayer_out);
  float weights[1 + kStreams][kStreams];
#pragma unroll
  for (int i = 0; i <= kStreams; ++i) {
    const float4 row = reinterpret_cast<const float4*>(mix)[i];
    weights[i][0] = row.x, weights[i][1] = row.y, weights[i][2] = row.z, weights[i][3] = row.w;
  }
  // Two columns at a time, since FnSlice leaves few registers.
  const auto mix_pair = [&](uint32_t uint4::* pair) {
    float2 sources[1 + kStreams] = {UnpackBf16(y.*pair)};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) sources[1 + i] = UnpackBf16(x[i].*pair);
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      float2 mixed = {};
#pragma unroll
      for (int i = 0; i <= kStreams; ++i)
        mixed.x += weights[i][j] * sources[i].x, mixed.y += weights[i][j] * sources[i].y;
      x[j].*pair = PackBf16(mixed.x, mixed.y);
    }
  };
  mix_pair(&uint4::x), mix_pair(&uint4::y), mix_pair(&uint4::z), mix_pair(&uint4::w);
}

// The norm before `fn`.
__device__ inline float NormFactor(const HyperConnectArgs& args, float squares) {
  return rsqrtf(__fdividef(squares, args.streams.cols) + args.norm.eps);
}

__device__ inline float Sigmoid(float x) { return FastReciprocal(1 + __expf(-x)); }

// Sinkhorn's iteration on m = diag(row_scale) * m0 * diag(column_scale). Only the two vectors
// change, which halves the chain of dependent instructions that a decode step waits for. Dividing
// a row by (its sum + eps) turns 1 / row_scale into (m0 * column_scale) + eps / row_scale.
__device__ inline void Sinkhorn(float (&m)[kStreams][kStreams], float eps, int iterations) {
  float row_scale[kStreams] = {1, 1, 1, 1};
  float row_divisor[kStreams] = {1, 1, 1, 1};
  float column_scale[kStreams];
  float column_divisor[kStreams] = {1, 1, 1, 1};
  for (int iteration = 1;; ++iteration) {
    for (int j = 0; j < kStreams; ++j) {
      column_divisor[j] *= eps;
      for (int i = 0; i < kStreams; ++i) column_divisor[j] += m[i][j] * row_scale[i];
      column_scale[j] = FastReciprocal(column_divisor[j]);
    }
    if (iteration >= iterations) break;
    for (int i = 0; i < kStreams; ++i) {
      row_divisor[i] *= eps;
      for (int j = 0; j < kStreams; ++j) row_divisor[i] += m[i][j] * column_scale[j];
      row_scale[i] = FastReciprocal(row_divisor[i]);
    }
  }
  for (int i = 0; i < kStreams; ++i) {
    for (int j = 0; j < kStreams; ++j) m[i][j] *= row_scale[i] * column_scale[j];
  }
}

// Turns a token's kHyperMixWidth logits into its row of `mix`, which one thread `writes`.
__device__ inline void FinishMix(const HyperConnectArgs& args,
                                 const float (&logits)[kHyperMixWidth], int64_t token,
                                 bool writes) {
  float m[kStreams][kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    float peak = -kInfinity;
    float sum = 0;
    for (int j = 0; j < kStreams; ++j) peak = fmaxf(peak, m[i][j] = logits[kStreams * (i + 1) + j]);
    for (float& value : m[i]) sum += value = __expf(value - peak);
    for (float& value : m[i]) value = value * FastReciprocal(sum) + args.hc_eps;
  }
  auto* out = reinterpret_cast<float4*>(args.mix.Row<float>(token));
  const float4 post = {2 * Sigmoid(logits[0]), 2 * Sigmoid(logits[1]), 2 * Sigmoid(logits[2]),
                       2 * Sigmoid(logits[3])};
  Sinkhorn(m, args.hc_eps, args.sinkhorn_iters);
  if (!writes) return;
  out[0] = post;
  for (int i = 0; i < kStreams; ++i) out[1 + i] = {m[i][0], m[i][1], m[i][2], m[i][3]};
}

}  // namespace hadal::gpu
