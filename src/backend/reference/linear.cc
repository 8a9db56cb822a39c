#include <algorithm>

#include "backend/host/host_matrix.h"
#include "backend/reference/dense.h"

namespace hadal::reference {

Rows Normalized(const Norm& norm, const Tensor& x) {
  Rows out(x.rows, x.cols);
  RmsNorm({.x = x, .norm = norm, .out = out.tensor()});
  return out;
}

Rows Multiply(const Tensor& x, const Matrix& weight, int group) {
  const HostMatrix matrix(weight);
  const MatrixShape& shape = weight.shape;
  Rows out(x.rows, shape.rows);
  // A few outputs at a time, so that their weights stay in cache for all tokens.
  const Rows decoded(8, shape.cols);
  for (int64_t first = 0; first < shape.rows && x.rows > 0; first += decoded.size()) {
    const int64_t count = std::min(decoded.size(), shape.rows - first);
    for (int64_t i = 0; i < count; ++i) matrix.DecodeRow(group, first + i, decoded[i].data());
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t i = 0; i < count; ++i) out[row][first + i] = Dot(decoded[i], RowOf(x, row));
    }
  }
  return out;
}

void Linear(const LinearArgs& args) {
  const Rows x = Normalized(args.norm, args.x);
  for (const Projection& projection : args.projections) {
    const MatrixShape& shape = projection.weight.shape;
    for (int group = 0; group < shape.groups && x.size() > 0; ++group) {
      const Rows y =
          Multiply(x.tensor().Cols(group * shape.cols, shape.cols), projection.weight, group);
      for (int64_t row = 0; row < x.size(); ++row) {
        const Vector out = Block(RowOf(projection.out, row), group, shape.rows);
        for (int i = 0; i < shape.rows; ++i) {
          const float bias = projection.bias ? projection.bias[group * shape.rows + i] : 0;
          out[i] = (projection.accumulate ? out[i] : 0) + (y[row][i] + bias);
        }
      }
    }
  }
}

}  // namespace hadal::reference
