// The tiles and the shared memory of the kernels that decode weights in registers (decoding.cuh).
#pragma once

#include <algorithm>

#include "backend/gpu/gemm/sm90/decoding.h"
#include "backend/gpu/gemm/sm90/tile.cuh"
#include "backend/gpu/gemm/sm90/unit_boxes.cuh"

namespace hadal::gpu::sm90 {

inline constexpr int kHalfStrips = kTileConsumerThreads / kWarpSize;
inline constexpr int kHalfRows = kHalfStrips * kStripRows;
inline constexpr int kMaxDecodingStages = 8;
// Eight tokens' rows of 128 bytes. A unit's second panel follows its first.
inline constexpr int kUnitPanels = 2;
inline constexpr int kPanelBytes = 8 * kRowBytes;

// Shared memory has the stages' inputs, their weights, this, and then the kernel's own table.
struct DecodingControl {
  Barrier full[kMaxDecodingStages];
  Barrier empty[kMaxDecodingStages];
};

struct DecodingPlan {
  UnitBoxes boxes;
  Gemm gemm;
  OrderedInput input;
  Overlap overlap;
  int tile_tokens;
  int halves;
  int token_tiles;
  int row_tiles;
  int input_bytes;  // Of a stage.
  int weight_bytes;
  int stages;

  HADAL_HOST_DEVICE int tiles() const { return token_tiles * row_tiles; }
  HADAL_HOST_DEVICE int control_offset() const { return stages * (input_bytes + weight_bytes); }
  HADAL_HOST_DEVICE int table_offset() const { return control_offset() + sizeof(DecodingControl); }

  __device__ Tile Find(int work) const {
    const int2 place = PlaceInBands(work, token_tiles, row_tiles);
    if (gemm.routed()) return TileAt(gemm, place.x, place.y);
    const int group_tiles = token_tiles / gemm.weight.groups;
    const int group = place.x / group_tiles;
    const int first = place.x % group_tiles * tile_tokens;
    return {group, group, first, min(tile_tokens, static_cast<int>(gemm.x.rows) - first), place.y};
  }
  __device__ int FirstStrip(const Tile& tile, int half) const {
    return (gemm.gated() ? tile.row_tile : tile.row_tile * halves + half) * kHalfStrips;
  }
};

// The tiles that end soonest. Smaller ones fill more SMs, but decode or load more for each product.
inline DecodingPlan PlanDecoding(const Stream& stream, const Gemm& gemm, const OrderedInput& input,
                                 const Overlap& overlap, int table_bytes) {
  DecodingPlan best = {};
  int64_t best_cycles = INT64_MAX;
  for (int halves = 2; halves >= (gemm.gated() ? 2 : 1); --halves) {
    for (int tokens = kTileTokens; tokens >= (gemm.routed() ? kTileTokens : 32); tokens -= 16) {
      DecodingPlan plan = {
          .gemm = gemm,
          .input = input,
          .overlap = overlap,
          .tile_tokens = tokens,
          .halves = halves,
          .token_tiles = gemm.routed() ? gemm.routing.count
                                       : gemm.weight.groups * CeilDiv<int>(gemm.x.rows, tokens),
          .row_tiles = RowTiles(gemm, halves * kHalfRows),
          .input_bytes = kUnitPanels * tokens * kRowBytes,
          .weight_bytes = halves * kHalfStrips * gemm.weight.unit_bytes};
      const int room = kSharedLimit - sizeof(DecodingControl) - table_bytes;
      plan.stages = std::min(room / (plan.input_bytes + plan.weight_bytes), kMaxDecodingStages);
      // Of a unit: one warpgroup decodes while the other multiplies.
      constexpr int kDecodeCycles = 400;
      constexpr int kBytesPerCycle = 36;
      const int product = 2 * kUnitPanels * tokens;
      const int64_t cycles = int64_t{CeilDiv(plan.tiles(), overlap.sms)} *
                             std::max(halves * (product + std::max(product, kDecodeCycles)),
                                      (plan.input_bytes + plan.weight_bytes) / kBytesPerCycle);
      if (cycles < best_cycles * 0.95) best = plan, best_cycles = cycles;
    }
  }
  best.boxes = UnitBoxes::Of(stream, gemm, kHalfStrips);
  return best;
}

inline LaunchShape ShapeOf(const Stream& stream, const DecodingPlan& plan, int table_bytes) {
  return {.grid = dim3(std::min(plan.tiles(), stream.num_sms())),
          .block = kTileThreads,
          .shared_bytes = static_cast<size_t>(plan.table_offset() + table_bytes),
          .stage = plan.gemm.stage()};
}

}  // namespace hadal::gpu::sm90
