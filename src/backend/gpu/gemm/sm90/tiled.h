// Hopper's matrix kernel for many tokens, on its 16-bit tensor cores.
#pragma once

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu::sm90 {

// F16 weights take their input in F16. This converts `x` into memory from `scratch`.
Tensor ConvertToF16(Stream& stream, Scratch& scratch, const Tensor& x);

// Takes every element but kSplitF32. Routed tiles have a capacity of kTileTokens.
void TiledGemm(Stream& stream, const Gemm& gemm);

}  // namespace hadal::gpu::sm90
