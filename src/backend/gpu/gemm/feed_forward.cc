// The feed-forward op: router, sort, gate and up, down, weighted sum.

#include "backend/gpu/gemm/feed_forward.h"

#include <algorithm>

#include "backend/gpu/gemm/mma_tiles.h"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

// Applies groups [first_group, first_group + groups) of `ffn` to every token, side by side.
FfnGemms PlanDense(Scratch& scratch, const Ffn& ffn, int first_group, int groups, const Tensor& x,
                   float swiglu_limit, const Tensor& out) {
  const int width = ffn.gate.shape.rows;
  const Tensor hidden = TakeActivations(scratch, x.rows, groups * width);
  return {.gate_up = {.weight = Packed(ffn.gate).Groups(first_group, groups),
                      .up = Packed(ffn.up).Groups(first_group, groups),
                      .swiglu_limit = swiglu_limit,
                      .x = x,
                      .out = hidden,
                      .out_group_stride = width,
                      .allow_fp8_input = groups == 1},
          .down = {.weight = Packed(ffn.down).Groups(first_group, groups),
                   .x = hidden,
                   .x_group_stride = width,
                   .out = out,
                   .out_group_stride = ffn.down.shape.rows,
                   .allow_fp8_input = groups == 1}};
}

FfnGemms PlanRouted(Scratch& scratch, const FeedForwardArgs& args, const Tensor& x,
                    const RoutingArgs& routing) {
  const int64_t pairs = x.rows * routing.slots;
  const Tensor hidden = TakeActivations(scratch, pairs, args.experts.gate.shape.rows);
  const ExpertTiles tiles = {.tiles = routing.tiles,
                             .count = routing.num_tiles,
                             .capacity = routing.tile_capacity,
                             .one_token = x.rows == 1};
  FfnGemms gemms = {.gate_up = {.weight = Packed(args.experts.gate),
                                .up = Packed(args.experts.up),
                                .swiglu_limit = args.swiglu_limit,
                                .x = x,
                                .out = hidden,
                                .routing = tiles,
                                .allow_fp8_input = true},
                    .down = {.weight = Packed(args.experts.down),
                             .x = hidden,
                             .out = TakeActivations(scratch, pairs, x.cols),
                             .routing = tiles,
                             .allow_fp8_input = true}};
  gemms.gate_up.routing.x_rows = routing.row_tokens;
  gemms.down.routing.awaited = true;
  return gemms;
}

// Streaming re-reads an expert for each tile, so tiles hold about twice an expert's mean load.
int TileCapacity(const Stream& stream, const FeedForwardArgs& args, bool must_stream) {
  const double load =
      static_cast<double>(args.x.rows) * args.router.top_k / args.router.gate.shape.rows;
  const auto tiles = [&](const Matrix& matrix) {
    if (stream.chip().run_gemms != nullptr) return matrix.shape.format != WeightFormat::kF32;
    return CanTile(stream, matrix.shape.format);
  };
  const bool can_tile = !must_stream && args.x.rows > kMaxStreamedTokens &&
                        tiles(args.experts.gate) && tiles(args.experts.up) &&
                        tiles(args.experts.down);
  if (load <= 4) return 8;
  if (load <= 8 || args.x.rows <= 16) return 16;
  if (!can_tile) return kMaxStreamedTokens;
  if (stream.chip().run_gemms != nullptr) return kTileTokens;
  return RoutedTileTokens(stream, args.experts.gate.shape.format, load);
}

// Leaves the normalised input in `x`.
RoutingArgs RouteTokens(Stream& stream, Scratch& scratch, const FeedForwardArgs& args, int slots,
                        const Tensor& x, HandOver hand_over) {
  constexpr int kMaxCutTokens = 256;  // Above this, the tokens alone fill the chip.
  const int tokens = args.x.rows;
  const int experts = args.router.gate.shape.rows;
  const int parts = tokens <= kMaxCutTokens ? kMaxRouterParts : 1;
  const int64_t cols = int64_t{parts} * experts;
  const Gemm gate = {
      .weight = Packed(args.router.gate),
      .x = args.x,
      .out = Tensor::Dense(scratch.Take<float>(tokens * cols), DType::kF32, tokens, cols),
      .out_group_stride = experts,
      .parts = parts};
  RunGemms(stream, {&gate, 1}, {.norm = args.norm, .copy = x});

  const int pairs = tokens * slots;
  const int capacity = TileCapacity(stream, args, hand_over.posts());
  // Each expert in use may have one tile that is not full.
  const int in_use = std::min(pairs, args.num_routed_groups() + slots - args.router.top_k);
  const int num_tiles = tokens == 1 ? pairs : in_use + (pairs - in_use) / capacity;
  if (args.stored()) {
    hand_over.x = x;
    hand_over.num_rows = pairs;
    hand_over.row_sources = scratch.Take<RowSource>(pairs);
  }
  const RoutingArgs routing = {.router = args.router,
                               .logits = gate.out,
                               .tokens = args.tokens,
                               .slots = slots,
                               .expert_ids = args.expert_ids,
                               .expert_counts = args.expert_counts,
                               .expert_groups = args.expert_groups,
                               .idle_rows = args.idle_rows,
                               .first_fused_group = args.num_routed_groups(),
                               .pair_experts = scratch.Take<int32_t>(pairs),
                               .pair_weights = scratch.Take<float>(pairs),
                               .pair_rows = scratch.Take<int32_t>(pairs),
                               .row_tokens = scratch.Take<int32_t>(pairs),
                               .tiles = scratch.Take<ExpertTile>(num_tiles),
                               .num_tiles = num_tiles,
                               .tile_capacity = capacity,
                               .hand_over = hand_over,
                               .image_bias = args.image_bias};
  Route(stream, routing);
  return routing;
}

std::vector<Gemm> StageOf(std::span<const FfnGemms> ffns, Gemm FfnGemms::* stage) {
  std::vector<Gemm> gemms;
  gemms.reserve(ffns.size());
  for (const FfnGemms& ffn : ffns) gemms.push_back(ffn.*stage);
  return gemms;
}

}  // namespace

Mixture RouteMixture(Stream& stream, Scratch& scratch, const FeedForwardArgs& args,
                     const HandOver& hand_over) {
  const int64_t tokens = args.x.rows;
  const int fused = args.num_fused();
  // With few tokens, fused experts run as unrouted products in the same launch: their weights can
  // then be fetched while the router still works.
  const bool sorts_fused = tokens > kMaxStreamedTokens || !args.shared.absent();
  const int slots = args.router.top_k + (sorts_fused ? fused : 0);
  const Tensor x = args.norm.absent() ? args.x : TakeActivations(scratch, tokens, args.x.cols);
  Mixture mixture = {.routing = RouteTokens(stream, scratch, args, slots, x, hand_over)};

  std::vector<FfnGemms>& ffns = mixture.ffns;
  Tensor shared_out;
  if (!args.shared.absent()) {
    shared_out = TakeActivations(scratch, tokens, x.cols);
    ffns.push_back(PlanDense(scratch, args.shared, 0, 1, x, args.swiglu_limit, shared_out));
  } else if (fused > 0 && !sorts_fused) {
    shared_out = TakeActivations(scratch, tokens, fused * x.cols);
    ffns.push_back(PlanDense(scratch, args.experts, args.num_routed_groups(), fused, x,
                             args.swiglu_limit, shared_out));
  }
  mixture.routed = PlanRouted(scratch, args, x, mixture.routing);
  ffns.push_back(mixture.routed);
  mixture.combine = {.routed = mixture.routed.down.out,
                     .pair_rows = mixture.routing.pair_rows,
                     .pair_weights = mixture.routing.pair_weights,
                     .slots = slots,
                     .shared = shared_out,
                     .out = args.out,
                     .accumulate = args.accumulate,
                     .hand_over = mixture.routing.hand_over};
  return mixture;
}

void ChooseExperts(Stream& stream, const Router& router, const Tensor& x, int32_t* expert_ids) {
  Scratch scratch(stream);
  RouteTokens(stream, scratch, {.x = x, .router = router, .expert_ids = expert_ids}, router.top_k,
              x, {});
}

void RunFfns(Stream& stream, std::span<const FfnGemms> ffns) {
  RunChainedGemms(stream, StageOf(ffns, &FfnGemms::gate_up), StageOf(ffns, &FfnGemms::down));
}

void FeedForward(Stream& stream, const FeedForwardArgs& args) {
  if (args.x.rows == 0) return;
  Scratch scratch(stream);
  if (!args.experts.absent()) {
    const Mixture mixture = RouteMixture(stream, scratch, args);
    RunFfns(stream, mixture.ffns);
    return Combine(stream, mixture.combine);
  }
  FfnGemms ffn = PlanDense(scratch, args.shared, 0, 1, args.x, args.swiglu_limit, args.out);
  ffn.down.accumulate = args.accumulate;
  RunGemms(stream, {&ffn.gate_up, 1}, {.norm = args.norm});
  RunGemms(stream, {&ffn.down, 1});
}

}  // namespace hadal::gpu
