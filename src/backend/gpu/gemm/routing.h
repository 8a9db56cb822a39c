// From router logits to rows sorted by expert, with all counts on the device.
#pragma once

#include <cstdint>

#include "backend/dense_ops.h"
#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/offload/hand_over.h"

namespace hadal::gpu {

inline constexpr int kMaxRouterParts = 4;

// A token has `slots` (token, expert) pairs: its router's choices, then any fused shared experts.
struct RoutingArgs {
  Router router;
  Tensor logits;  // [T, parts * n_routed_experts], f32; the parts are summed
  const int32_t* tokens = nullptr;
  int slots = 0;
  int32_t* expert_ids = nullptr;           // Optional, as in FeedForwardArgs.
  int32_t* expert_counts = nullptr;        // Likewise.
  const int32_t* expert_groups = nullptr;  // Likewise.
  const int32_t* idle_rows = nullptr;
  int first_fused_group = 0;

  int32_t* pair_experts = nullptr;  // [T, slots]: groups, or kElsewhere
  float* pair_weights = nullptr;    // [T, slots]; 0 for a pair that is elsewhere, and has no row
  int32_t* pair_rows = nullptr;     // [T, slots]: the pair's place in the sorted order
  int32_t* row_tokens = nullptr;    // [T * slots]
  ExpertTile* tiles = nullptr;      // [num_tiles]
  int num_tiles = 0;
  int tile_capacity = 0;
  HandOver hand_over;                 // For a layer of the expert store.
  const float* image_bias = nullptr;  // Optional, as in FeedForwardArgs.
};

void Route(Stream& stream, const RoutingArgs& args);

// out (+)= the weighted sum of each token's expert outputs, plus its shared ones, in a fixed order.
struct CombineArgs {
  Tensor routed;  // [T * slots, d], BF16, in sorted order
  const int32_t* pair_rows = nullptr;
  const float* pair_weights = nullptr;
  int slots = 0;
  Tensor shared;  // Optional, [T, n * d], BF16
  Tensor out;     // [T, d], BF16
  bool accumulate = false;
  HandOver hand_over;  // As given to Route.
};

void Combine(Stream& stream, const CombineArgs& args);

}  // namespace hadal::gpu
