#include "backend/reference/vision.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <vector>

#include "backend/reference/vectors.h"
#include "base/numeric.h"

namespace hadal::reference {

void EmbedPatch(const EmbedPatchesArgs& args, int64_t patch) {
  const int size = args.patch_size;
  const int64_t line_bytes = int64_t{3} * args.across * size;
  const uint8_t* corner =
      args.pixels + patch / args.across * size * line_bytes + patch % args.across * size * 3;
  std::array<float, 3 * kMaxPatchSize * kMaxPatchSize> values;
  size_t count = 0;
  for (int channel = 0; channel < 3; ++channel) {
    for (int y = 0; y < size; ++y) {
      for (int x = 0; x < size; ++x) {
        const float byte = corner[y * line_bytes + 3 * x + channel];
        values[count++] = Bf16ToFloat(FloatToBf16((byte / 255 - 0.5F) / 0.5F));
      }
    }
  }
  const Vector out = RowOf(args.out, patch);
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = Dot({args.weight + i * count, count}, {values.data(), count}) + args.bias[i];
  }
}

void GatherCell(const GatherCellsArgs& args, int64_t cell) {
  const int side = args.side;
  const int64_t columns = CeilDiv(args.across, side);
  const int64_t down = args.x.rows / args.across;
  const Vector out = RowOf(args.out, cell);
  for (int member = 0; member < side * side; ++member) {
    const int64_t y = cell / columns * side + member / side;
    const int64_t x = cell % columns * side + member % side;
    const bool inside = y < down && x < args.across;
    for (int64_t channel = 0; channel < args.x.cols; ++channel) {
      out[channel * side * side + member] =
          inside ? RowOf(args.x, y * args.across + x)[channel] : 0;
    }
  }
}

void GeluOfRow(const Tensor& x, int64_t row) {
  for (float& z : RowOf(x, row)) z *= 0.5F * (1 + std::erf(z / std::numbers::sqrt2_v<float>));
}

void RotatePatch(const PatchAttentionArgs& args, int64_t patch) {
  const int pairs = args.head_dim / 2;
  const Vector queries_and_keys = RowOf(args.qkv, patch).first(2 * args.out.cols);
  for (int pair = 0; pair < pairs; ++pair) {
    const int64_t place = pair < pairs / 2 ? patch / args.across : patch % args.across;
    const float angle = static_cast<float>(place) * args.frequencies[pair % (pairs / 2)];
    const float cos = std::cos(angle);
    const float sin = std::sin(angle);
    for (size_t i = pair; i < queries_and_keys.size(); i += args.head_dim) {
      const float u = queries_and_keys[i];
      const float v = queries_and_keys[i + pairs];
      queries_and_keys[i] = u * cos - v * sin;
      queries_and_keys[i + pairs] = u * sin + v * cos;
    }
  }
}

void PatchAttention(const PatchAttentionArgs& args) {
  const int64_t patches = args.qkv.rows;
  const int64_t heads = args.out.cols / args.head_dim;
  const float scale = 1 / std::sqrt(static_cast<float>(args.head_dim));
  for (int64_t patch = 0; patch < patches; ++patch) RotatePatch(args, patch);
  std::vector<float> shares(patches);
  for (int64_t head = 0; head < heads; ++head) {
    const auto part = [&](int64_t patch, int which) {
      return Block(RowOf(args.qkv, patch), which * heads + head, args.head_dim);
    };
    for (int64_t patch = 0; patch < patches; ++patch) {
      for (int64_t i = 0; i < patches; ++i) shares[i] = scale * Dot(part(patch, 0), part(i, 1));
      Softmax(shares);
      const Vector out = Block(RowOf(args.out, patch), head, args.head_dim);
      std::ranges::fill(out, 0.0F);
      for (int64_t i = 0; i < patches; ++i) AddScaled(shares[i], part(i, 2), out);
    }
  }
}

}  // namespace hadal::reference
