// Hopper's table of kernels, and which of its matrix kernels takes a product.
#include "backend/gpu/attention/sm90/kernels.h"
#include "backend/gpu/core/chip_kernels.h"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/tiled.h"
#include "backend/gpu/indexer/sm90/kernels.h"

namespace hadal::gpu::sm90 {
namespace {

bool TakesGemm(const Gemm& gemm, bool beside_routed) {
  constexpr int kMaxStreamedFp8Tokens = 4;
  if (gemm.routed()) return gemm.routing.capacity == kTileTokens;
  if (gemm.parts > 1 || gemm.weight.element == Element::kSplitF32) return false;
  const bool skinny = TakesFp8(gemm) && !beside_routed;
  return gemm.x.rows > (skinny ? kMaxStreamedFp8Tokens : kMaxStreamedTokens);
}

// Adjacent products with the same input convert it once.
void RunEachGemm(Stream& stream, std::span<const Gemm> gemms) {
  Scratch scratch(stream);
  const Gemm* converted = nullptr;
  Fp8Input input;
  for (const Gemm& gemm : gemms) {
    if (!TakesFp8(gemm)) {
      TiledGemm(stream, gemm);
      continue;
    }
    if (converted == nullptr || converted->x.data != gemm.x.data || converted->routed() ||
        gemm.routed()) {
      input = ConvertToFp8(stream, scratch, gemm);
      converted = &gemm;
    }
    (input.terms == 2 ? SkinnyGemm : ScaledGemm)(stream, gemm, input);
  }
}

}  // namespace

const ChipKernels kKernels = {.name = "Hopper",
                              .takes_gemm = TakesGemm,
                              .run_gemms = RunEachGemm,
                              .mla_prefill = MlaPrefill,
                              .prefers_wide_tiles = PrefersWideTiles,
                              .attend_wide = AttendWide,
                              .take_gathered_keys = TakeGatheredKeys,
                              .score_prompt = ScorePrompt,
                              .score_packed_keys = ScorePackedKeys,
                              .forks_graphs = true};

}  // namespace hadal::gpu::sm90
