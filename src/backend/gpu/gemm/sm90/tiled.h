// Hopper's matrix kernel for many tokens, on its 16-bit tensor cores.
#pragma once

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu::sm90 {

// Takes every element but kSplitF32. Routed tiles have a capacity of kTileTokens.
void TiledGemm(Stream& stream, const Gemm& gemm);

// What TiledGemm does for kE2m1.
void Mxfp4Gemm(Stream& stream, const Gemm& gemm);

}  // namespace hadal::gpu::sm90
