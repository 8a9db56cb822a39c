// How the kernels of mma_tiles.cuh cut a product into blocks, from the size of the card.
#pragma once

#include <algorithm>

#include "backend/blocks/units.h"
#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu::tiles {

inline constexpr int kMaxWarps = 8;
inline constexpr int kRunTokens = 8;  // Of one instruction.
inline constexpr int kMaxDepth = 3;   // Steps whose copies are under way.
inline constexpr int kLargestSlotBytes = blocks::kLargestUnitBytes;
// A warp stores this many tokens at a time, from rows of this many floats.
inline constexpr int kStoredTokens = 32;
inline constexpr int kStoredStride = 2 * kStripRows + 4;

// A unit's room in shared memory.
HADAL_HOST_DEVICE constexpr int SlotBytes(Element element, int unit_bytes) {
  return unit_bytes + (element == Element::kE4m3 ? 16 : 0);
}

// The runs that a tile multiplies. Kernels have a loop for only some counts, and for fewer where a
// loop is long.
HADAL_HOST_DEVICE constexpr int RunsFor(int tokens, bool few_loops) {
  const int runs = CeilDiv(tokens, kRunTokens);
  if (few_loops) return runs <= 4 ? 4 : RoundUp(runs, 8);
  return runs <= 2 ? 2 : RoundUp(runs, runs <= 4 ? 1 : runs <= 8 ? 2 : 4);
}

// The steps that fit, given the bytes of one.
HADAL_HOST_DEVICE constexpr int DepthFor(int ring_bytes, int input_bytes, int weight_bytes) {
  int depth = 0;
  for (int i = 1; i <= kMaxDepth; ++i)
    depth += (i + 1) * input_bytes + i * weight_bytes <= ring_bytes;
  return depth;
}

struct Card {
  int num_sms;
  int shared_bytes;  // The most for one block.
};

inline Card CardOf(const Stream& stream) {
  return {stream.num_sms(), std::min<int>(stream.max_shared_bytes(), stream.chip().max_tile_bytes)};
}

struct KernelShape {
  int input_bytes;  // Of one token in one step.
  int max_runs;
  bool few_loops;
};

struct Plan {
  int tokens;  // The most in a tile.
  int warps;   // Those that multiply. All of them copy inputs.
  int token_tiles;
  int row_tiles;
  int ring_bytes;
  int book_start;  // The weights' codebook, which follows the rings in shared memory.
  int book_bytes;
};

Plan PlanTiles(const Card& card, const Gemm& gemm, const KernelShape& kernel);

}  // namespace hadal::gpu::tiles
