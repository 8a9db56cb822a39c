// Hopper's table of kernels, and which of its matrix kernels takes a product.
#include <algorithm>
#include <tuple>
#include <variant>
#include <vector>

#include "backend/gpu/attention/sm90/kernels.h"
#include "backend/gpu/core/chip_kernels.h"
#include "backend/gpu/gemm/sm90/decoding.h"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/one_token.h"
#include "backend/gpu/gemm/sm90/tiled.h"
#include "backend/gpu/indexer/sm90/kernels.h"
#include "backend/gpu/rows/sm90/connect_many.h"

namespace hadal::gpu::sm90 {
namespace {

bool TakesGemm(const Gemm& gemm, bool beside_routed) {
  constexpr int kMaxStreamedFp8Tokens = 6;
  if (gemm.routed()) return gemm.routing.capacity == kTileTokens;
  if (gemm.parts > 1 || gemm.weight.element == Element::kSplitF32) return false;
  const bool skinny = TakesFp8(gemm) && !beside_routed;
  return gemm.x.rows > (skinny ? kMaxStreamedFp8Tokens : kMaxStreamedTokens);
}

// A product's input, as its kernel takes it.
using Input = std::variant<Tensor, Fp8Input, OrderedInput>;

Input PrepareInput(Stream& stream, Scratch& scratch, const Gemm& gemm) {
  if (TakesFp8(gemm)) return ConvertToFp8(stream, scratch, gemm);
  if (NeedsDecoding(gemm)) return OrderInput(stream, scratch, gemm);
  return gemm.weight.element == Element::kF16 ? ConvertToF16(stream, scratch, gemm.x) : gemm.x;
}

bool ShareInput(const Gemm& a, const Gemm& b) {
  const auto key = [](const Gemm& gemm) {
    // Only the input in FP8 blocks is gathered.
    const bool gathered = TakesFp8(gemm) && gemm.routed();
    return std::tuple(gemm.x.data, gemm.weight.cols, gemm.routed() ? 1 : gemm.weight.groups,
                      gemm.routing.others > 0, gathered, TakesFp8(gemm), NeedsDecoding(gemm),
                      gemm.weight.element == Element::kF16);
  };
  return key(a) == key(b);
}

double Work(const Gemm& gemm) {
  return 1.0 * gemm.out.rows * gemm.weight.rows * gemm.weight.cols * (gemm.gated() ? 2 : 1) *
         (gemm.routed() ? 1 : gemm.weight.groups) * (TakesFp8(gemm) ? 1 : 2);
}

// Prepares each input once, and then runs the products side by side.
void RunEachGemm(Stream& stream, std::span<const Gemm> gemms) {
  Scratch scratch(stream);
  std::vector<Input> inputs;
  double work = 0;
  bool beside = gemms.size() > 1;
  for (const Gemm& gemm : gemms) {
    const size_t first =
        std::ranges::find_if(gemms, [&](const Gemm& other) { return ShareInput(gemm, other); }) -
        gemms.begin();
    inputs.push_back(first < inputs.size() ? inputs[first] : PrepareInput(stream, scratch, gemm));
    work += Work(gemm);
    // Experts fill the chip, and so does streaming weights.
    beside = beside && !gemm.routed() && gemm.x.rows > kMaxStreamedTokens;
  }
  for (size_t i = 0; i < gemms.size(); ++i) {
    Gemm gemm = gemms[i];
    const double share = beside ? Work(gemm) / work : 1;
    const Overlap overlap = {.leads = beside && i == 0,
                             .follows = beside && i > 0,
                             .sms = std::max(static_cast<int>(share * stream.num_sms()), 1)};
    if (const auto* ordered = std::get_if<OrderedInput>(&inputs[i])) {
      WideningGemm(stream, gemm, *ordered, overlap);
    } else if (const auto* fp8 = std::get_if<Fp8Input>(&inputs[i])) {
      fp8->terms == 2 ? SkinnyGemm(stream, gemm, *fp8) : ScaledGemm(stream, gemm, *fp8, overlap);
    } else {
      gemm.x = std::get<Tensor>(inputs[i]);
      TiledGemm(stream, gemm, overlap);
    }
  }
}

}  // namespace

const ChipKernels kKernels = {.name = "Hopper",
                              .run_one_token = RunOneToken,
                              .takes_gemm = TakesGemm,
                              .run_gemms = RunEachGemm,
                              .connect_many = ConnectMany,
                              .mla_prefill = MlaPrefill,
                              .prefers_wide_tiles = PrefersWideTiles,
                              .attend_wide = AttendWide,
                              .take_gathered_keys = TakeGatheredKeys,
                              .score_prompt = ScorePrompt,
                              .score_packed_keys = ScorePackedKeys,
                              .forks_graphs = true};

}  // namespace hadal::gpu::sm90
