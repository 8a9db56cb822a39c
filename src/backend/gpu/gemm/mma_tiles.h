// The portable matrix kernel for many tokens.
#pragma once

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu {

// Whether it takes this format, on this chip.
bool CanTile(const Stream& stream, WeightFormat format);

// Whether it is faster than the streaming kernel. Routed products must have tiles of kTileTokens.
bool PrefersTiles(const Stream& stream, const Gemm& gemm);

// With the chip's own arithmetic where it has one.
void RunTiles(Stream& stream, const Gemm& gemm);

}  // namespace hadal::gpu
