// Grouped-query attention, as in Qwen2, Qwen3 and Llama.
#pragma once

#include "model/builder.h"

namespace hadal {

class GqaAttention {
 public:
  GqaAttention(Builder& builder, const LayerSpec& layer);

  // x += Attention(norm(x)), with x [T, d], act.
  void AddTo(const Pass& pass, const Tensor& x, const Norm& norm) const;

 private:
  struct BiasedLinear {
    Matrix weight;
    const float* bias = nullptr;
  };

  const Exchange* exchange_;
  HeadCut cut_;
  int head_dim_;
  Rope rope_;
  BiasedLinear q_proj_, k_proj_, v_proj_, o_proj_;
  Norm q_norm_, k_norm_;  // Of each head. Only Qwen3 has them.
  const PagedCache* cache_;
  Tensor q_, k_, v_, heads_;
};

}  // namespace hadal
