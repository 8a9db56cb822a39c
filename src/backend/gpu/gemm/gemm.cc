#include "backend/gpu/gemm/gemm.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "backend/gpu/gemm/latent.h"
#include "backend/gpu/gemm/mma_tiles.h"
#include "backend/gpu/gemm/streaming.h"
#include "backend/gpu/gemm/unlike_pair.h"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

bool IsStreamed(const Stream& stream, const Gemm& gemm, bool beside_routed) {
  if (stream.chip().takes_gemm == nullptr) return !PrefersTiles(stream, gemm);
  return !stream.chip().takes_gemm(gemm, beside_routed);
}

// Each head's columns of `x` times that head's group.
void MultiplyHeads(Stream& stream, const PackedMatrix& weight, const Tensor& x,
                   int64_t x_head_stride, const Tensor& out) {
  const Gemm gemm = {.weight = weight,
                     .x = x,
                     .x_group_stride = static_cast<int>(x_head_stride),
                     .out = out,
                     .out_group_stride = static_cast<int>(out.cols / weight.groups)};
  RunGemms(stream, {&gemm, 1});
}

}  // namespace

void RunGemms(Stream& stream, std::span<const Gemm> gemms, const InputNorm& input) {
  if (gemms.empty() || gemms.front().x.rows == 0) return;
  Scratch scratch(stream);
  const Tensor& x = gemms.front().x;
  std::optional<Tensor> normalised;
  if (!input.norm.absent() &&
      (std::ranges::any_of(gemms, IsUnlikePair) || !CanNormaliseWhileStreaming(stream, gemms))) {
    normalised = input.copy.absent() ? TakeActivations(scratch, x.rows, x.cols) : input.copy;
    RmsNorm(stream, {.x = x, .norm = input.norm, .out = *normalised});
  }

  std::vector<Gemm> streamed;
  std::vector<Gemm> others;
  const bool any_routed = std::ranges::any_of(gemms, &Gemm::routed);
  for (Gemm gemm : gemms) {
    gemm.x = normalised.value_or(gemm.x);
    if (IsUnlikePair(gemm)) {
      RunUnlikePair(stream, gemm);
    } else {
      (IsStreamed(stream, gemm, any_routed) ? streamed : others).push_back(gemm);
    }
  }
  if (!streamed.empty()) StreamGemms(stream, streamed, normalised ? InputNorm{} : input);
  if (stream.chip().run_gemms != nullptr) return stream.chip().run_gemms(stream, others);
  for (const Gemm& gemm : others) RunTiles(stream, gemm);
}

void RunChainedGemms(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second) {
  const bool one_token = !first.empty() && first.back().routing.one_token;
  const auto run_one_token = stream.chip().run_one_token;
  if (one_token && run_one_token != nullptr && run_one_token(stream, first, second)) return;
  const bool any_routed = std::ranges::any_of(first, &Gemm::routed);
  const auto streamed = [&](const Gemm& gemm) {
    return !IsUnlikePair(gemm) && IsStreamed(stream, gemm, any_routed);
  };
  if (any_routed && std::ranges::all_of(first, streamed) && std::ranges::all_of(second, streamed)) {
    return StreamChainedGemms(stream, first, second);
  }
  RunGemms(stream, first);
  RunGemms(stream, second);
}

void Linear(Stream& stream, const LinearArgs& args) {
  std::vector<Gemm> gemms;
  for (const Projection& projection : args.projections) {
    const MatrixShape& shape = projection.weight.shape;
    gemms.push_back({.weight = Packed(projection.weight),
                     .x = args.x,
                     .x_group_stride = shape.cols,
                     .out = projection.out,
                     .out_group_stride = shape.rows,
                     .bias = projection.bias,
                     .accumulate = projection.accumulate,
                     .allow_fp8_input = shape.groups == 1,
                     .allow_fp8_groups = true});
  }
  RunGemms(stream, gemms, {.norm = args.norm});
}

void AbsorbQueries(Stream& stream, const LatentUp& kv_b, const Tensor& q, const Tensor& out) {
  MultiplyHeads(stream, kv_b.split() ? Packed(kv_b.keys) : TransposedKeys(kv_b.whole), q,
                kNopeDim + kRopeDim, out);
}

void ExpandValues(Stream& stream, const LatentUp& kv_b, const Tensor& latents, const Tensor& out) {
  MultiplyHeads(stream,
                kv_b.split() ? Packed(kv_b.values) : Packed(kv_b.whole).Rows(kNopeDim, kNopeDim),
                latents, kLatentDim, out);
}

void ExpandLatents(Stream& stream, const LatentUp& kv_b, int first_head, int num_heads,
                   const Tensor& latents, const Tensor& out) {
  const auto expand = [&](const PackedMatrix& weight, int first_col) {
    Tensor part = out;
    part.data = out.Row<uint16_t>(0) + first_col;
    MultiplyHeads(stream, weight.Groups(first_head, num_heads), latents, 0, part);
  };
  if (!kv_b.split()) return expand(Packed(kv_b.whole), 0);
  expand(TransposedKeys(kv_b.keys), 0);
  expand(Packed(kv_b.values), kNopeDim);
}

}  // namespace hadal::gpu
