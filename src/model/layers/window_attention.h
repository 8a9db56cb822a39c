// V4's attention: a sliding window, and in CSA and HCA layers compressed entries as well.
#pragma once

#include <optional>

#include "model/builder.h"
#include "model/layers/compressor.h"
#include "model/layers/indexer.h"
#include "model/layers/projections.h"

namespace hadal {

class WindowAttention {
 public:
  WindowAttention(Builder& builder, const LayerSpec& layer);

  // Replaces `x`, [T, d] act, with Attention(x). `mode` is kCausal or kBlock.
  void Apply(const Pass& pass, const Tensor& x, WindowMode mode) const;

  // Stores the window entries of norm(x), and attends to nothing.
  void StoreContext(const Pass& pass, const Tensor& x, const Norm& norm) const;

 private:
  void DeclareCompression(Builder& builder, const LayerSpec& layer, int ratio);
  void ProjectInput(const Pass& pass, const Tensor& x) const;
  WindowAttentionArgs StoreArguments(const Pass& pass, WindowMode mode) const;

  const Exchange* exchange_;
  HeadCut cut_;
  int window_;
  Rope rope_;
  LinearLayer wq_a_, wq_b_, wkv_, wo_a_;
  Norm q_norm_, kv_norm_;
  const float* sinks_;
  Matrix wo_b_;
  const RingCache* recent_;
  Tensor heads_;
  std::optional<Compressor> compressor_;
  std::optional<Compressor> index_compressor_;  // These two are in CSA layers only.
  std::optional<Indexer> indexer_;
};

}  // namespace hadal
