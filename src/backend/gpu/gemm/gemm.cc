#include "backend/gpu/gemm/gemm.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "backend/gpu/gemm/latent.h"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/tiled.h"
#include "backend/gpu/gemm/streaming.h"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

// `beside_routed`: it could share a streaming launch with routed experts.
bool IsStreamed(const Stream& stream, const Gemm& gemm, bool beside_routed) {
  constexpr int kMaxStreamedFp8Tokens = 4;
  if (gemm.routed()) return gemm.routing.capacity != kTileTokens;
  if (!stream.hopper_kernels() || gemm.parts > 1 || gemm.weight.element == Element::kSplitF32) {
    return true;
  }
  const bool skinny = sm90::TakesFp8(gemm) && !beside_routed;
  return gemm.x.rows <= (skinny ? kMaxStreamedFp8Tokens : kMaxStreamedTokens);
}

// Adjacent products with the same input convert it once.
void RunOnHopper(Stream& stream, std::span<const Gemm> gemms) {
  Scratch scratch(stream);
  const Gemm* converted = nullptr;
  sm90::Fp8Input input;
  for (const Gemm& gemm : gemms) {
    if (!sm90::TakesFp8(gemm)) {
      sm90::TiledGemm(stream, gemm);
      continue;
    }
    if (converted == nullptr || converted->x.data != gemm.x.data || converted->routed() ||
        gemm.routed()) {
      input = sm90::ConvertToFp8(stream, scratch, gemm);
      converted = &gemm;
    }
    (input.terms == 2 ? sm90::SkinnyGemm : sm90::ScaledGemm)(stream, gemm, input);
  }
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
  if (!input.norm.absent() && !CanNormaliseWhileStreaming(stream, x)) {
    normalised = input.copy.absent() ? TakeActivations(scratch, x.rows, x.cols) : input.copy;
    RmsNorm(stream, {.x = x, .norm = input.norm, .out = *normalised});
  }

  std::vector<Gemm> streamed;
  std::vector<Gemm> others;
  const bool any_routed = std::ranges::any_of(gemms, &Gemm::routed);
  for (Gemm gemm : gemms) {
    gemm.x = normalised.value_or(gemm.x);
    (IsStreamed(stream, gemm, any_routed) ? streamed : others).push_back(gemm);
  }
  if (!streamed.empty()) StreamGemms(stream, streamed, normalised ? InputNorm{} : input);
  RunOnHopper(stream, others);
}

void RunChainedGemms(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second) {
  const bool any_routed = std::ranges::any_of(first, &Gemm::routed);
  const auto streamed = [&](const Gemm& gemm) { return IsStreamed(stream, gemm, any_routed); };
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
                     .allow_fp8_input = shape.groups == 1});
  }
  RunGemms(stream, gemms, {.norm = args.norm});
}

void AbsorbQueries(Stream& stream, const Matrix& kv_b, const Tensor& q, const Tensor& out) {
  MultiplyHeads(stream, TransposedKeys(kv_b), q, kNopeDim + kRopeDim, out);
}

void ExpandValues(Stream& stream, const Matrix& kv_b, const Tensor& latents, const Tensor& out) {
  MultiplyHeads(stream, Packed(kv_b).Rows(kNopeDim, kNopeDim), latents, kLatentDim, out);
}

void ExpandLatents(Stream& stream, const Matrix& kv_b, int first_head, int num_heads,
                   const Tensor& latents, const Tensor& out) {
  MultiplyHeads(stream, Packed(kv_b).Groups(first_head, num_heads), latents, 0, out);
}

}  // namespace hadal::gpu
