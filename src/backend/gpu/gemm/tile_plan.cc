#include "backend/gpu/gemm/tile_plan.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "checkpoint/blocks/codebooks.h"

namespace hadal::gpu::tiles {
namespace {

// The clocks of one step of one block, roughly. There are four tensor cores, so with eight warps
// one multiplies while another prepares. The multiprocessor reads L2 meanwhile.
int StepClocks(const PackedMatrix& weight, int runs, int warps, int bytes) {
  constexpr int kBytesPerClock = 32;
  const int preparing = weight.element == Element::kBf16 ? 300 : 600;
  const int products = runs * UnitCols(weight.element) * 4 / 5;
  return std::max(
      {preparing + products, CeilDiv(warps, 4) * products + preparing / 2, bytes / kBytesPerClock});
}

}  // namespace

// Large tiles read the least, and small ones fill the card.
Plan PlanTiles(const Card& card, const Gemm& gemm, const KernelShape& kernel) {
  constexpr int kReservedBytes = 1024;  // By the driver for each block, or for its barriers.
  const PackedMatrix& weight = gemm.weight;
  const int max_tokens = kernel.max_runs * kRunTokens;
  const int blocks_per_sm = kTileTokens / max_tokens;
  const blocks::Book book =
      weight.element == Element::kBlocks ? blocks::TypeOf(weight.format).book : blocks::Book::kNone;
  const int book_bytes = blocks::BookSize(book) * sizeof(uint32_t);
  const int room = card.shared_bytes / blocks_per_sm - kReservedBytes - book_bytes;
  const int pairs = CeilDiv(weight.strips(), gemm.gated() ? 1 : 2);
  Plan best = {};
  int64_t least_clocks = std::numeric_limits<int64_t>::max();
  for (int tokens = max_tokens; tokens > 0; tokens -= kStoredTokens) {
    if (gemm.routed() && tokens != gemm.routing.capacity) continue;
    for (int warps = kMaxWarps; warps > 1; warps /= 2) {
      const int runs = RunsFor(tokens, kernel.few_loops);
      const int input_bytes = runs * kRunTokens * kernel.input_bytes;
      const int weight_bytes = warps * 2 * SlotBytes(weight.element, weight.unit_bytes);
      if (DepthFor(room, input_bytes, weight_bytes) < 1) continue;
      const int wanted = std::max<int>(input_bytes + kMaxDepth * (input_bytes + weight_bytes),
                                       warps * kStoredTokens * kStoredStride * sizeof(float));
      const Plan plan = {.tokens = tokens,
                         .warps = warps,
                         .token_tiles = gemm.routed()
                                            ? gemm.routing.count
                                            : weight.groups * CeilDiv<int>(gemm.x.rows, tokens),
                         .row_tiles = CeilDiv(pairs, warps),
                         .ring_bytes = std::min(room, wanted),
                         .book_start = blocks::BookStart(book),
                         .book_bytes = book_bytes};
      const int64_t clocks =
          CeilDiv<int64_t>(int64_t{plan.token_tiles} * plan.row_tiles, card.num_sms) *
          StepClocks(weight, runs, warps, input_bytes + weight_bytes);
      if (clocks < least_clocks) {
        least_clocks = clocks;
        best = plan;
      }
    }
  }
  HADAL_CHECK(best.warps > 0, "no tile fits {} bytes of shared memory", card.shared_bytes);
  return best;
}

}  // namespace hadal::gpu::tiles
