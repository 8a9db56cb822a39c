// The compressor, which pools each group of tokens into one cache entry.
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
  // After the projections. `latents` is as in CompressArgs.
  void Store(const Pass& pass, const Tensor& latents = {}) const;

  const PagedCache& cache() const { return *cache_; }

 private:
  Rope rope_;
  LinearLayer wkv_, wgate_;
  const float* ape_ = nullptr;
  Norm norm_;
  const RingCache* rows_ = nullptr;  // A group of one token needs neither this nor gates.
  const PagedCache* cache_;
};

// V4.1's index keys, each of which is a projection of a compressed entry.
class EntryKeys {
 public:
  // `keys` describes the cache that it fills, and its name is the prefix of the tensors.
  EntryKeys(Builder& builder, const PoolDeclaration& keys, const Rope& rope);

  // Stores the compressor's entries, and their keys.
  void Store(const Pass& pass, const Compressor& compressor) const;

  const PagedCache& cache() const { return *cache_; }

 private:
  Rope rope_;
  Tensor latents_;
  LinearLayer wk_;
  Norm norm_;
  const PagedCache* cache_;
};

}  // namespace hadal
