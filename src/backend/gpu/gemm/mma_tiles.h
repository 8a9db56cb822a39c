// The portable matrix kernel for many tokens.
#pragma once

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu {

// Whether it takes this format, on this chip.
bool CanTile(const Stream& stream, WeightFormat format);

// The capacity of the tiles of experts that have this many tokens on average, above 8. It is
// kMaxStreamedTokens where streaming is faster.
int RoutedTileTokens(const Stream& stream, WeightFormat format, double mean_tokens);

// Whether it is faster than the streaming kernel. For routed products their capacity decides.
bool PrefersTiles(const Stream& stream, const Gemm& gemm);

// With the chip's own arithmetic where it has one.
void RunTiles(Stream& stream, const Gemm& gemm);

}  // namespace hadal::gpu
