// Manifold-constrained hyper-connections: V4's residual of four streams.
#include <algorithm>

#include "backend/reference/dense.h"

namespace hadal::reference {
namespace {

// Divides each of the matrix's lines by its sum. A line's elements are `step` apart.
void DivideBySums(Vector matrix, int step, float eps) {
  for (int line = 0; line < kStreams; ++line) {
    const int first = line * (kStreams / step);
    float sum = 0;
    for (int i = 0; i < kStreams; ++i) sum += matrix[first + i * step];
    for (int i = 0; i < kStreams; ++i) matrix[first + i * step] /= sum + eps;
  }
}

// Turns logits into a nearly doubly stochastic matrix. The count is fixed, as in training.
void Sinkhorn(Vector matrix, int iterations, float eps) {
  constexpr int kAlongRows = 1;
  constexpr int kAlongColumns = kStreams;
  for (int i = 0; i < kStreams; ++i) Softmax(Block(matrix, i, kStreams));
  for (float& value : matrix) value += eps;
  DivideBySums(matrix, kAlongColumns, eps);
  for (int iteration = 1; iteration < iterations; ++iteration) {
    DivideBySums(matrix, kAlongRows, eps);
    DivideBySums(matrix, kAlongColumns, eps);
  }
}

}  // namespace

void HyperPost(const HyperConnectArgs& args, int64_t row) {
  const ConstVector y = RowOf(args.y, row);
  const Vector streams = RowOf(args.streams, row);
  std::array<float, kHyperMixWidth> mix;
  std::ranges::copy(RowOf(args.mix, row), mix.begin());
  const size_t d = y.size();
  for (size_t col = 0; col < d; ++col) {
    std::array<float, kStreams> sources;
    for (int i = 0; i < kStreams; ++i) sources[i] = streams[i * d + col];
    for (int j = 0; j < kStreams; ++j) {
      float sum = mix[j] * y[col];
      for (int i = 0; i < kStreams; ++i) sum += mix[kStreams + i * kStreams + j] * sources[i];
      streams[j * d + col] = sum;
    }
  }
}

void HyperPre(const HyperConnectArgs& args, int64_t row, ConstVector products) {
  const ConstVector streams = RowOf(args.streams, row);
  const float inverse_rms = InverseRms(streams, args.norm.eps);
  const auto logit = [&](int n) {
    return args.scale[std::min(n / kStreams, 2)] * products[n] * inverse_rms + args.base[n];
  };

  const Vector out = RowOf(args.out, row);
  std::ranges::fill(out, 0.0F);
  for (int i = 0; i < kStreams; ++i) {
    float weight = args.fn_rows > 0 ? Sigmoid(logit(i)) + args.hc_eps : 0;
    if (args.pre_weights != PreWeights::kOwn) {
      float& carried = RowOf(args.carried, row)[i];
      const float delayed = args.pre_weights == PreWeights::kCarried ? carried : i == 0 ? 1 : 0;
      if (args.fn_rows > 0) carried = weight;
      weight = delayed;
    }
    AddScaled(weight, Block(streams, i, out.size()), out);
  }
  if (args.normalizes) Normalize(args.norm, out, out);
  if (args.fn_rows <= kStreams) return;

  const Vector mix = RowOf(args.mix, row);
  for (int j = 0; j < kStreams; ++j) mix[j] = 2 * Sigmoid(logit(kStreams + j));
  for (int n = kStreams; n < kHyperMixWidth; ++n) mix[n] = logit(kStreams + n);
  Sinkhorn(mix.subspan(kStreams), args.sinkhorn_iters, args.hc_eps);
}

void HyperConnect(const HyperConnectArgs& args) {
  for (int64_t row = 0; row < args.streams.rows; ++row) {
    if (!args.y.absent()) HyperPost(args, row);
    if (!args.collapses()) continue;
    const ConstVector streams = RowOf(args.streams, row);
    std::array<float, kMaxFnRows> products;
    for (int n = 0; n < args.fn_rows; ++n) {
      products[n] = Dot({args.fn + n * streams.size(), streams.size()}, streams);
    }
    HyperPre(args, row, products);
  }
}

}  // namespace hadal::reference
