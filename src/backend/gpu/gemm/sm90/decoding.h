// Hopper's matrix kernels for many tokens and weights that must be decoded: MXFP4, and the elements
// with sub-blocks.
#pragma once

#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/gemm/sm90/overlap.h"

namespace hadal::gpu::sm90 {

// Gemm::x with each unit's columns in the order in which the lanes decode the weights, and padded
// with zeros to whole units. Sizes count in pieces of 16 bytes.
struct OrderedInput {
  uint4* pieces = nullptr;
  int row_pieces = 0;
  int group_pieces = 0;  // 0 if the groups share their input.
};

inline bool NeedsDecoding(const Gemm& gemm) {
  return gemm.weight.element == Element::kE2m1 || HasSubBlocks(gemm.weight.element);
}

OrderedInput OrderInput(Stream& stream, Scratch& scratch, const Gemm& gemm);

void WideningGemm(Stream& stream, const Gemm& gemm, const OrderedInput& input,
                  const Overlap& overlap);

}  // namespace hadal::gpu::sm90
