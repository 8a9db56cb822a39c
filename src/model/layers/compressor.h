// V4's compressor, which pools each group of tokens into one cache entry.
#pragma once

#include <string>

#include "model/builder.h"
#include "model/layers/projections.h"

namespace hadal {

class Compressor {
 public:
  // `entries` describes the cache that it fills, and its name is the prefix of the tensors.
  Compressor(Builder& builder, const PoolDeclaration& entries, const Rope& rope);

  // The attention layer runs these with its own, on its input.
  void AddProjections(Projections& of_input) const;
  // After the projections.
  void Store(const Pass& pass) const;

  const PagedCache& cache() const { return *cache_; }

 private:
  Rope rope_;
  LinearLayer wkv_, wgate_;
  const float* ape_;
  Norm norm_;
  const RingCache* rows_;
  const PagedCache* cache_;
};

}  // namespace hadal
