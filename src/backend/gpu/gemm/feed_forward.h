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
  std::vector<FfnGemms> ffns;  // The shared experts, and `routed` unless it has no groups.
  CombineArgs combine;
};

// With host experts, `expert_groups` numbers theirs on from the last of `experts`. Each choice also
// adds 1 to `placement_counts`, if given.
Mixture RouteMixture(Stream& stream, Scratch& scratch, const FeedForwardArgs& args,
                     int32_t* placement_counts = nullptr);

std::vector<Gemm> StageOf(std::span<const FfnGemms> ffns, Gemm FfnGemms::* stage);
void RunFfns(Stream& stream, std::span<const FfnGemms> ffns);

}  // namespace hadal::gpu
