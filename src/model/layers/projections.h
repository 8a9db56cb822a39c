// Short forms of Backend::Linear.
#pragma once

#include <array>
#include <cstddef>

#include "model/builder.h"

namespace hadal {

// A matrix, and the activation that receives its product.
struct LinearLayer {
  Matrix weight;
  Tensor out;  // [max_tokens, rows]
};

// One projection of norm(x).
inline void Project(Backend& backend, const Tensor& x, const Norm& norm,
                    const Projection& projection) {
  backend.Linear({.x = x, .norm = norm, .projections = {&projection, 1}});
}

// Several projections of one input, which the back end runs as one op.
class Projections {
 public:
  explicit Projections(const Pass& pass) : pass_(pass) {}

  void Add(const LinearLayer& layer) {
    list_.at(size_++) = {.weight = layer.weight, .out = pass_.Rows(layer.out)};
  }

  void Run(const Tensor& x, const Norm& norm = {}) const {
    pass_.backend.Linear({.x = x, .norm = norm, .projections = {list_.data(), size_}});
  }

 private:
  const Pass& pass_;
  std::array<Projection, kMaxProjections> list_;
  size_t size_ = 0;
};

}  // namespace hadal
