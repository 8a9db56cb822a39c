// The input of the block-scaled instruction for NVFP4, which takes NVFP4 on both sides.
//
// An input is the sum of three such terms, each rounding what the one before has left. One term is
// off by 0.095 of the input's size, two by 0.008, and three by less than BF16's 0.0017.
#pragma once

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu::sm120 {

// A token's 128 columns: the codes of each term, and then the eight scales of each. With an odd
// number of pieces in a row, the same piece of eight tokens lies in eight different banks.
inline constexpr int kNvfp4Terms = 3;
inline constexpr int kNvfp4TermBytes = 64;
inline constexpr int kNvfp4ScalesOffset = kNvfp4Terms * kNvfp4TermBytes;
inline constexpr int kNvfp4InputBytes = kNvfp4ScalesOffset + 48;

// A routed product's rows are gathered.
struct Nvfp4Input {
  std::byte* steps;     // [units, gemm.out.rows, kNvfp4InputBytes]
  float* token_scales;  // [gemm.out.rows]
};

Nvfp4Input RoundToNvfp4(Stream& stream, Scratch& scratch, const Gemm& gemm);

}  // namespace hadal::gpu::sm120
