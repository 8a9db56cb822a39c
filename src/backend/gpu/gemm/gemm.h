// One matrix product as the kernels see it: plain, per group, or per routed expert.
#pragma once

#include <cstdint>
#include <span>

#include "backend/dense_ops.h"
#include "backend/gpu/core/stream.h"
#include "backend/packed_layout.h"

namespace hadal::gpu {

// Up to this many tokens, a product is bound by reading its weights, and they are streamed.
inline constexpr int kMaxStreamedTokens = 32;
// The tokens in a tile of the other kernels.
inline constexpr int kTileTokens = 128;

// Adjacent rows that one expert multiplies. A tile that is not needed has none.
struct alignas(16) ExpertTile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
  // Only for the streaming kernel. If not 0, the FFN has just its first hidden channels: this many,
  // a multiple of 128.
  int32_t channels;
};

struct ExpertTiles {
  const ExpertTile* tiles = nullptr;  // [count], device memory
  int count = 0;                      // 0: the product is not routed.
  int capacity = 0;                   // The most rows in a tile: 8, 16, 32 or kTileTokens.
  const int32_t* x_rows = nullptr;    // The input row of each row. Null: the row itself.
  // An earlier routed product has already waited for `tiles`, so they may be read like weights.
  bool awaited = false;
  // The op's tiles that other launches take. Sums are split as for all, so that how they are
  // rounded does not depend on which experts share a launch.
  int others = 0;
  bool one_token = false;  // Then tile i is row i, or empty.
};

struct Gemm {
  PackedMatrix weight;
  PackedMatrix up;  // If present, `weight` is the gate, and the result is their SwiGLU.
  float swiglu_limit = 0;
  bool half_of_gated = false;  // It is a gate or its `up` alone, since their formats differ.

  Tensor x;  // BF16
  int x_group_stride = 0;
  Tensor out;  // BF16 or f32
  int out_group_stride = 0;
  const float* bias = nullptr;
  bool accumulate = false;

  ExpertTiles routing;
  // Cuts the columns of a small one-group matrix among blocks. Part p goes where group p would.
  int parts = 1;
  // Large batches may round x to E4M3, as DeepSeek's own code does. For one group, or routed.
  bool allow_fp8_input = false;
  bool allow_fp8_groups = false;  // Likewise for several groups, where a chip's kernels can.

  HADAL_HOST_DEVICE bool gated() const { return !up.absent(); }
  HADAL_HOST_DEVICE bool routed() const { return routing.count > 0; }
  OpStage stage() const { return routed() ? OpStage::kExperts : OpStage::kProduct; }
};

// A norm of the input that all products of a call share.
struct InputNorm {
  Norm norm;
  Tensor copy;  // Optional: receives the normalised input.
};

inline Tensor TakeActivations(Scratch& scratch, int64_t rows, int64_t cols) {
  return Tensor::Dense(scratch.Take<uint16_t>(rows * cols), DType::kBf16, rows, cols);
}

// Runs up to kMaxProjections independent products, each on the kernel that suits it.
void RunGemms(Stream& stream, std::span<const Gemm> gemms, const InputNorm& input = {});

// Runs `first` and then `second`, where each tile or group of second[i] reads only what the same
// one of first[i] writes. It may then start as soon as that is there.
void RunChainedGemms(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second);

}  // namespace hadal::gpu
