// The float32 vector maths that the reference ops are written in.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "backend/attention_ops.h"

namespace hadal::reference {

using Vector = std::span<float>;
using ConstVector = std::span<const float>;

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

inline Vector RowOf(const Tensor& tensor, int64_t row) {
  return {tensor.Row<float>(row), static_cast<size_t>(tensor.cols)};
}

// Block `index` of equal blocks, such as one head of a row.
template <typename T>
std::span<T> Block(std::span<T> vector, int64_t index, int64_t width) {
  return vector.subspan(index * width, width);
}

// A temporary matrix, zero at first.
class Rows {
 public:
  Rows(int64_t rows, int64_t cols)
      : values_(rows * cols), tensor_(Tensor::Dense(values_.data(), DType::kF32, rows, cols)) {}
  Rows(Rows&&) = default;

  int64_t size() const { return tensor_.rows; }
  Vector operator[](int64_t row) const { return RowOf(tensor_, row); }
  const Tensor& tensor() const { return tensor_; }

 private:
  std::vector<float> values_;
  Tensor tensor_;
};

inline float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// For ranking: rows that only pad a batch may hold NaN, which has no order.
inline float NanToLowest(float x) { return std::isnan(x) ? kMinusInfinity : x; }

float Dot(ConstVector a, ConstVector b);
void AddScaled(float scale, ConstVector x, Vector sum);

// `sink` is a further logit that takes its share and has no place in the result.
void Softmax(Vector x, float sink = kMinusInfinity);

// 1 / sqrt(mean(x^2) + eps)
float InverseRms(ConstVector x, float eps);

// `out` may be x. A norm without a gain only divides, and an absent one copies.
void Normalize(const Norm& norm, ConstVector x, Vector out);

// Writes the indices of the best.size() largest keys, best first. The lower index wins a tie.
void FindBest(ConstVector keys, std::span<int32_t> best);

// RoPE at one position, for vectors of `width` values.
class Rotation {
 public:
  Rotation(const Rope& rope, int position, int width = kRopeDim);

  void Interleaved(Vector x) const;
  void UndoInterleaved(Vector x) const;
  void HalfSplit(Vector x) const;

 private:
  static constexpr int kMaxPairs = 64;

  int num_pairs_;
  std::array<float, kMaxPairs> cos_;
  std::array<float, kMaxPairs> sin_;
};

}  // namespace hadal::reference
