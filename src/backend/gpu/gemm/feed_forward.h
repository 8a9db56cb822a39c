// The steps of a mixture of experts, for code that has more to do between them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/gemm/routing.h"

namespace hadal::gpu {

// The two products of an FFN, through hidden activations in scratch.
struct FfnGemms {
  Gemm gate_up;
  Gemm down;
};

// What is left to do once the tokens are routed: RunFfns, then Combine.
struct Mixture {
  RoutingArgs routing;
  FfnGemms routed;             // Of FeedForwardArgs::experts.
  std::vector<FfnGemms> ffns;  // The shared experts, and then `routed`.
  CombineArgs combine;
};

// `hand_over` lacks its `x` and its rows, which this fills in.
Mixture RouteMixture(Stream& stream, Scratch& scratch, const FeedForwardArgs& args,
                     const HandOver& hand_over = {});

// Only chooses experts, for `x` as it is. `expert_ids` is [T, top_k].
void ChooseExperts(Stream& stream, const Router& router, const Tensor& x, int32_t* expert_ids);

void RunFfns(Stream& stream, std::span<const FfnGemms> ffns);

}  // namespace hadal::gpu
