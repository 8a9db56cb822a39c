#include "backend/reference/vectors.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace hadal::reference {
namespace {

void Turn(float cos, float sin, float& u, float& v) {
  const float turned_u = u * cos - v * sin;
  v = u * sin + v * cos;
  u = turned_u;
}

}  // namespace

float Dot(ConstVector a, ConstVector b) {
  // Separate sums let the compiler use vector registers.
  constexpr size_t kNumSums = 16;
  std::array<float, kNumSums> sums = {};
  const size_t whole = a.size() / kNumSums * kNumSums;
  for (size_t i = 0; i < whole; i += kNumSums) {
    for (size_t j = 0; j < kNumSums; ++j) sums[j] += a[i + j] * b[i + j];
  }
  float total = std::reduce(sums.begin(), sums.end());
  for (size_t i = whole; i < a.size(); ++i) total += a[i] * b[i];
  return total;
}

void AddScaled(float scale, ConstVector x, Vector sum) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += scale * x[i];
}

void Softmax(Vector x, float sink) {
  float largest = sink;
  for (const float value : x) largest = std::max(largest, value);
  double sum = std::exp(sink - largest);
  for (float& value : x) {
    value = std::exp(value - largest);
    sum += value;
  }
  for (float& value : x) value /= static_cast<float>(sum);
}

float InverseRms(ConstVector x, float eps) { return 1 / std::sqrt(Dot(x, x) / x.size() + eps); }

void Normalize(const Norm& norm, ConstVector x, Vector out) {
  const float factor = norm.absent() ? 1 : InverseRms(x, norm.eps);
  for (size_t i = 0; i < x.size(); ++i) out[i] = x[i] * factor;
  if (norm.absent() || norm.gain == nullptr) return;
  for (size_t i = 0; i < x.size(); ++i) out[i] *= norm.gain[i];
}

void FindBest(ConstVector keys, std::span<int32_t> best) {
  if (best.empty()) return;
  const auto ranks_before = [&](int32_t a, int32_t b) {
    const float key_a = NanToLowest(keys[a]);
    const float key_b = NanToLowest(keys[b]);
    return key_a != key_b ? key_a > key_b : a < b;
  };
  // A heap whose front is the worst index kept so far.
  std::iota(best.begin(), best.end(), 0);
  std::ranges::make_heap(best, ranks_before);
  for (size_t index = best.size(); index < keys.size(); ++index) {
    if (!ranks_before(index, best.front())) continue;
    std::ranges::pop_heap(best, ranks_before);
    best.back() = index;
    std::ranges::push_heap(best, ranks_before);
  }
  std::ranges::sort_heap(best, ranks_before);
}

Rotation::Rotation(const Rope& rope, int position, int width) : num_pairs_(width / 2) {
  HADAL_CHECK(num_pairs_ <= kMaxPairs, "rotary width {}", width);
  for (int i = 0; i < num_pairs_; ++i) {
    const float angle = static_cast<float>(position) * rope.frequencies[i];
    cos_[i] = rope.magnitude * std::cos(angle);
    sin_[i] = rope.magnitude * std::sin(angle);
  }
}

void Rotation::Interleaved(Vector x) const {
  for (int i = 0; i < num_pairs_; ++i) Turn(cos_[i], sin_[i], x[2 * i], x[2 * i + 1]);
}

void Rotation::UndoInterleaved(Vector x) const {
  for (int i = 0; i < num_pairs_; ++i) Turn(cos_[i], -sin_[i], x[2 * i], x[2 * i + 1]);
}

void Rotation::HalfSplit(Vector x) const {
  for (int i = 0; i < num_pairs_; ++i) Turn(cos_[i], sin_[i], x[i], x[i + num_pairs_]);
}

}  // namespace hadal::reference
