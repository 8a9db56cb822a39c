// A layer's dense FFN or mixture of experts, in every architecture.
#pragma once

#include "model/builder.h"

namespace hadal {

class FeedForward {
 public:
  FeedForward(Builder& builder, const LayerSpec& layer);

  // `x` is [T, d], act. The first adds FFN(norm(x)) to it; the second replaces it with FFN(x).
  void AddTo(const Pass& pass, const Tensor& x, const Norm& norm) const;
  void Apply(const Pass& pass, const Tensor& x) const;

 private:
  FeedForwardArgs Arguments(const Pass& pass, const Tensor& x) const;

  const Builder* builder_;
  Router router_;
  const float* image_bias_ = nullptr;
  Ffn experts_;
  int store_layer_ = -1;
  const int32_t* tape_ = nullptr;
  Ffn shared_;
  float swiglu_limit_;
  int32_t* expert_counts_ = nullptr;
  const int32_t* expert_groups_ = nullptr;
  int num_elsewhere_ = 0;
};

}  // namespace hadal
