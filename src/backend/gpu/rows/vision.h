// The vision tower's ops on a GPU.
#pragma once

#include "backend/gpu/core/stream.h"
#include "backend/vision_ops.h"

namespace hadal::gpu {

class GpuVision final : public VisionOps {
 public:
  explicit GpuVision(Stream& stream) : stream_(stream) {}

  void EmbedPatches(const EmbedPatchesArgs& args) override;
  void PatchAttention(const PatchAttentionArgs& args) override;
  void GatherCells(const GatherCellsArgs& args) override;
  void Gelu(const Tensor& x) override;

 private:
  Stream& stream_;
};

}  // namespace hadal::gpu
