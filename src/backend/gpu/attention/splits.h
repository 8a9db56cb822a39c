// Cuts the keys of a small batch into pieces, so that it fills the chip, and merges the results.
//
// A unit is a run of tokens that read the same keys. The host fixes only the number of blocks; how
// many pieces each unit gets follows from the positions, on the device (splits.cuh).
#pragma once

#include "backend/gpu/core/stream.h"
#include "base/tensor.h"

namespace hadal::gpu {

struct SplitRequest {
  Tensor out;  // [T, heads * width], BF16
  int heads = 0;
  int unit_tokens = 1;
  int max_tiles = 0;         // A bound on the key tiles of a unit.
  int blocks_per_piece = 1;  // Each takes some of the unit's heads.
  int resident_blocks = 0;   // How many blocks the chip runs at once.
};

struct Splits {
  Tensor out;
  int heads = 0;
  int width = 0;
  int unit_tokens = 0;
  int units = 0;
  int num_pieces = 0;   // To launch; some may find no work.
  int even_pieces = 0;  // Of each unit; 0 to deal `shared_pieces` in proportion to the keys.
  int shared_pieces = 0;

  // A unit's rows are its tokens' heads. These are unused if even_pieces is 1.
  Bf16* partials = nullptr;   // [num_pieces * unit_rows(), width], normalised
  float* log_sums = nullptr;  // [num_pieces * unit_rows()], base 2
  int2* ranges = nullptr;     // [units]: the first piece and how many did work.

  HADAL_HOST_DEVICE int unit_rows() const { return unit_tokens * heads; }

  // A row's pieces are adjacent in `partials` and `log_sums`. `count` of the unit's did work.
  HADAL_HOST_DEVICE int FirstPlace(int first_piece, int count, int row) const {
    return first_piece * unit_rows() + row * (even_pieces > 0 ? even_pieces : count);
  }

  // The pieces run along y, and on into z where y cannot hold them.
  dim3 Grid(int blocks_per_piece) const {
    constexpr int kMaxGridY = 65535;
    const int layers = CeilDiv(num_pieces, kMaxGridY);
    return dim3(blocks_per_piece, CeilDiv(num_pieces, layers), layers);
  }
};

Splits PlanSplits(Scratch& scratch, const SplitRequest& request);

// Completes `out` after the attention kernel. `rounds` is as WindowAttentionArgs::rounds_output.
void MergeSplits(Stream& stream, const Splits& splits, bool rounds = false);

}  // namespace hadal::gpu
