// Multi-head latent attention (DeepSeek-V2, section 2.1). In V3.2 an indexer makes it sparse.
#pragma once

#include <optional>

#include "model/builder.h"
#include "model/layers/indexer.h"
#include "model/layers/projections.h"

namespace hadal {

class MlaAttention {
 public:
  MlaAttention(Builder& builder, const LayerSpec& layer);

  // x += Attention(norm(x)), with x [T, d], act.
  void AddTo(const Pass& pass, const Tensor& x, const Norm& norm) const;

 private:
  struct IndexKeys {
    LinearLayer wk;
    const float* gain = nullptr;
    const float* bias = nullptr;
    const PagedCache* cache = nullptr;
  };

  void DeclareIndexer(Builder& builder, const LayerSpec& layer);
  void ProjectInput(const Pass& pass, const Tensor& x, const Norm& norm) const;
  void StoreIndexKeys(const Pass& pass) const;
  bool Selects(const Pass& pass) const;

  const Exchange* exchange_;
  HeadCut cut_;
  Rope rope_;
  float scale_;
  LinearLayer q_a_;  // Absent where `q_` takes the input itself.
  Norm q_norm_;
  LinearLayer q_, kv_a_;
  Norm kv_norm_;
  LatentUp kv_b_;
  Matrix o_proj_;
  const PagedCache* cache_;
  Tensor heads_;
  std::optional<Indexer> indexer_;
  IndexKeys index_keys_;
};

}  // namespace hadal
