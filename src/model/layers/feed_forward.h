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

  const Exchange* exchange_;
  Router router_;
  Ffn experts_;
  Ffn host_experts_;
  Ffn shared_;
  float swiglu_limit_;
  int32_t* expert_counts_ = nullptr;
  const int32_t* expert_groups_ = nullptr;
  int num_elsewhere_ = 0;
};

}  // namespace hadal
