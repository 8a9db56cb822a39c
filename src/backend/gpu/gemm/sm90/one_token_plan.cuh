// How a launch divides its products.
//
// An item is one strip of one expert; in a gated product, that strip of both matrices. A block
// takes adjacent items of each product and cuts them into slices of a few units, which its warps
// take in turn. So a block reads long runs of memory, and needs the inputs of few experts.
#pragma once

#include "backend/gpu/gemm/divisor.h"
#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/gemm/sub_blocks.cuh"

namespace hadal::gpu::sm90::one_token {

inline constexpr int kMaxWarps = 20;
inline constexpr int kStages = 2;                                 // Slots of each warp.
inline constexpr int kSlotBytes = 2 * blocks::kLargestUnitBytes;  // Holds a slice.
inline constexpr int kInputPieces = 3;                            // Of each thread.
inline constexpr int kMaxJobs = 2;  // Shared experts, then routed ones.

// What an input is converted to. See one_token_input.cuh.
enum class Layout { kBf16, kF16, kBytes, kShuffledBytes };
inline constexpr int kLayouts = 4;

// Adjacent items, or experts.
struct Share {
  int first;
  int count;
};

struct Job {
  Gemm gemm;
  int strip_units;
  int slice_units;
  Divisor strip_slices;
  Divisor strips;
  // Each block has `fewest` items, and `extra` blocks from `first_extra` on have one more.
  int fewest;
  int extra;
  int first_extra;
  int vector_bytes;  // From one expert's converted input to the next one's. 0: they have the same.
  int input_offset;  // These two are in shared memory.
  int book_offset;
  BookRange book;

  HADAL_HOST_DEVICE int item_slices() const { return strip_slices.value << gemm.gated(); }
  HADAL_HOST_DEVICE Share ShareOf(int block, int blocks) const {
    const int place = block - first_extra + (block < first_extra ? blocks : 0);
    return {place * fewest + (place < extra ? place : extra), fewest + (place < extra)};
  }
  HADAL_HOST_DEVICE Share ExpertsOf(int block, int blocks) const {
    const auto [item, count] = ShareOf(block, blocks);
    const int first = strips.Quotient(item);
    return {first, count == 0 ? 0 : strips.Quotient(item + count - 1) + 1 - first};
  }
};

// Vectors that some jobs multiply.
struct Input {
  const Bf16* x;
  int stride;  // To the next expert's. 0: there is one.
  int cols;
  Divisor vector_pieces;
  int job;                // Whose share says which of them a block needs.
  int offsets[kLayouts];  // In shared memory; 0 for a layout that is not wanted.
};

struct Plan {
  int num_jobs;
  int num_inputs;
  Input inputs[kMaxJobs];
  int sums_offset;  // In shared memory, which starts with the warps' slots.
  Job jobs[kMaxJobs];
};

void Launch(Stream& stream, const LaunchShape& shape, const Plan& plan);

}  // namespace hadal::gpu::sm90::one_token
