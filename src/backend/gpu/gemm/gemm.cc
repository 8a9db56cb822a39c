#include "backend/gpu/gemm/gemm.h"

#include <optional>
#include <vector>

#include "backend/gpu/gemm/latent.h"
#include "backend/gpu/gemm/sm90/tiled.h"
#include "backend/gpu/gemm/streaming.h"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

bool TakesTiles(const Stream& stream, const Gemm& gemm) {
  if (gemm.routed()) return gemm.routing.capacity == kTileTokens;
  return stream.hopper_kernels() && gemm.x.rows > kMaxStreamedTokens && gemm.parts == 1 &&
         gemm.weight.element != Element::kSplitF32;
}

// Products with the same input convert it once.
void RunTiled(Stream& stream, std::span<const Gemm> gemms) {
  Scratch scratch(stream);
  std::vector<sm90::TiledInput> inputs;
  for (const Gemm& gemm : gemms) {
    const sm90::Operand operand = sm90::OperandFor(gemm);
    std::optional<sm90::TiledInput> input;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (gemms[i].x.data == gemm.x.data && inputs[i].operand == operand) input = inputs[i];
    }
    inputs.push_back(input ? *input : sm90::PrepareInput(stream, scratch, gemm.x, operand));
    sm90::TiledGemm(stream, gemm, inputs.back());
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
  if (!input.norm.absent() && !CanNormaliseWhileStreaming(x)) {
    normalised = input.copy.absent() ? TakeActivations(scratch, x.rows, x.cols) : input.copy;
    RmsNorm(stream, {.x = x, .norm = input.norm, .out = *normalised});
  }

  std::vector<Gemm> streamed;
  std::vector<Gemm> tiled;
  for (Gemm gemm : gemms) {
    gemm.x = normalised.value_or(gemm.x);
    (TakesTiles(stream, gemm) ? tiled : streamed).push_back(gemm);
  }
  if (!streamed.empty()) StreamGemms(stream, streamed, normalised ? InputNorm{} : input);
  RunTiled(stream, tiled);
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
