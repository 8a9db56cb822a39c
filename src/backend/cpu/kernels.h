// The inner loops of the CPU back end. They are compiled once for each instruction set and reached
// through a table. Each runs on the calling thread, on data that fits its caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "backend/host/host_matrix.h"

namespace hadal::blocks {
struct Products;
}

namespace hadal::cpu {

inline constexpr int kMaxLanes = 16;

// The most tokens in one product with a panel.
inline constexpr int kTokenBlock = 96;

// Activations as MXFP4 weights take them. Only the kernels that made a block can read it.
struct Int8Block {
  int8_t even[kMxfp4GroupSize / 2];
  int8_t odd[kMxfp4GroupSize / 2];
  int32_t offset;  // Cancels the constant that makes the weights unsigned.
  float scale;
};

// kPanelRows rows of a HostMatrix, in PanelOrder::kByColumn.
struct Panel {
  WeightFormat format;
  int cols;
  const std::byte* values;
  const std::byte* scales;
};

// Consecutive values in a stored format, with one scale for each `group_size` of them.
struct EncodedRun {
  WeightFormat format;
  const std::byte* values;
  int count;  // A multiple of kMaxLanes, like group_size.
  int group_size = count;
  const std::byte* scales = nullptr;
  DType scale_dtype = DType::kF32;  // Or kE8m0 or kE4m3.
};

// c[i][j] = sum over k of a[i][k * a_step] * b[k][j], plus the old c[i][j] with `accumulate`.
struct Gemm {
  int rows;
  int cols;  // A multiple of Kernels::lanes.
  int depth;
  const float* const* a;
  int64_t a_step = 1;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  bool accumulate = false;
};

// One step of a running softmax down each column of `scores`, which become weights. What was summed
// with earlier weights must be multiplied by `correction`.
struct SoftmaxStep {
  float* scores;  // [rows, cols]
  int rows;
  int cols;        // A multiple of Kernels::lanes.
  float* largest;  // This and the next two: [cols]
  float* total;
  float* correction;
};

struct Kernels {
  std::string_view instruction_set;
  int lanes;  // Floats in a vector; divides kMaxLanes.

  // These write a tile of [num_tokens <= kTokenBlock, kPanelRows]. `x` has a row for each token.
  void (*multiply_floats)(const Panel& panel, const float* const* x, int num_tokens, float* tile);
  void (*multiply_mxfp4)(const Panel& panel, const Int8Block* const* x, int num_tokens,
                         float* tile);
  void (*quantize)(const float* x, int num_blocks, Int8Block* blocks);
  const blocks::Products* block_products;

  void (*gemm)(const Gemm& gemm);
  void (*decode)(const EncodedRun& run, float* out);
  // gate = silu(gate) * up, within `limit` unless that is 0. `count` is a multiple of `lanes`.
  void (*swiglu)(float* gate, const float* up, int count, float limit);
  void (*softmax_step)(const SoftmaxStep& step);
  // out[i] = sum over j of weights[j] * max(x[i][j], 0). `cols` is a multiple of `lanes`.
  void (*sum_positive)(const float* x, int rows, int cols, const float* weights, float* out);
};

// Those that this processor can run, fastest first. There is always one.
std::vector<const Kernels*> SupportedKernels();

}  // namespace hadal::cpu
