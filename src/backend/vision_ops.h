// The ops that only a vision tower needs. `reference/` defines what they compute, and dense_ops.h
// has the conventions. An image's patches, and its cells, are rows in reading order.
#pragma once

#include <cstdint>

#include "base/tensor.h"

namespace hadal {

inline constexpr int kMaxPatchSize = 32;
inline constexpr int kMaxPatchHeadDim = 128;

// A linear layer over each patch's values, by channel, row and column. A value is
// (byte / 255 - 0.5) / 0.5, rounded to BF16.
struct EmbedPatchesArgs {
  const uint8_t* pixels = nullptr;  // [rows of pixels, across * patch_size, 3]
  int across = 0;                   // Patches in a row of the image.
  int patch_size = 0;
  const float* weight = nullptr;  // [width, 3 * patch_size^2], which is no width for a Matrix
  const float* bias = nullptr;    // [width]
  Tensor out;                     // [patches, width], act
};

// Every patch attends to all. Queries and keys are rotated in pairs (i, i + head_dim / 2): the
// first half of the pairs by the patch's row, and the second by its column.
struct PatchAttentionArgs {
  Tensor qkv;  // [patches, 3 * width], act; overwritten
  int across = 0;
  int head_dim = 0;
  const float* frequencies = nullptr;  // [head_dim / 4]
  Tensor out;                          // [patches, width], act
};

// A cell's row has channel c of its patch (i, j) at (c * side + i) * side + j. Patches beyond the
// image's edge are zeros.
struct GatherCellsArgs {
  Tensor x;  // [patches, width], act
  int across = 0;
  int side = 0;  // Of a cell, in patches.
  Tensor out;    // [cells, width * side^2], act
};

class VisionOps {
 public:
  virtual ~VisionOps() = default;

  virtual void EmbedPatches(const EmbedPatchesArgs& args) = 0;
  virtual void PatchAttention(const PatchAttentionArgs& args) = 0;
  virtual void GatherCells(const GatherCellsArgs& args) = 0;
  // In place, and by the error function.
  virtual void Gelu(const Tensor& x) = 0;
};

}  // namespace hadal
