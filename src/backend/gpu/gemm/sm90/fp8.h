// Hopper's matrix kernels for weights in FP8 blocks, on its FP8 tensor cores.
#pragma once

#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/gemm/sm90/overlap.h"

namespace hadal::gpu::sm90 {

// Gemm::x as E4M3, in tiles of tokens that are gathered as the routing says. A tile has a block for
// each unit of the weights: rows as wgmma reads them from shared memory, then each token's scale.
struct Fp8Input {
  int tile_tokens = 0;
  // With 2, row tile_tokens + i holds what rounding left out of row i. Their sum is the BF16 value,
  // to within 2^-17 of the block's largest.
  int terms = 1;
  int units = 0;
  std::byte* data = nullptr;

  HADAL_HOST_DEVICE int value_bytes() const { return terms * tile_tokens * kRowBytes; }
  HADAL_HOST_DEVICE int block_bytes() const { return value_bytes() + 4 * tile_tokens; }
  HADAL_HOST_DEVICE std::byte* Block(int tile, int unit) const {
    return data + (int64_t{tile} * units + unit) * block_bytes();
  }
};

// Whether the kernels here take the product.
inline bool TakesFp8(const Gemm& gemm) {
  const bool groups = gemm.allow_fp8_groups && gemm.x.rows > kMaxStreamedTokens;
  return (gemm.allow_fp8_input || groups) && gemm.weight.element == Element::kE4m3 &&
         gemm.weight.row_scales == nullptr;
}

// Up to kMaxStreamedTokens that are not routed get two terms, and all others tiles of kTileTokens.
Fp8Input ConvertToFp8(Stream& stream, Scratch& scratch, const Gemm& gemm);

// For two terms.
void SkinnyGemm(Stream& stream, const Gemm& gemm, const Fp8Input& input);
// For one.
void ScaledGemm(Stream& stream, const Gemm& gemm, const Fp8Input& input, const Overlap& overlap);

}  // namespace hadal::gpu::sm90
