// Hopper's matrix kernel for many tokens, on its 16-bit tensor cores.
#pragma once

#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/gemm/sm90/overlap.h"

namespace hadal::gpu::sm90 {

// Takes kBf16, kF16 and kE4m3. Routed tiles have a capacity of kTileTokens.
void TiledGemm(Stream& stream, const Gemm& gemm, const Overlap& overlap);

// With kF16, Gemm::x must come from this.
Tensor ConvertToF16(Stream& stream, Scratch& scratch, const Tensor& x);

}  // namespace hadal::gpu::sm90
