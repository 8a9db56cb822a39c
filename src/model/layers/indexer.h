// The query side of the lightning indexer, from V3.2 on: it chooses the cache entries that each
// token attends to. The attention layer makes the keys.
#pragma once

#include <string>

#include "model/builder.h"
#include "model/layers/projections.h"

namespace hadal {

class Indexer {
 public:
  Indexer(Builder& builder, const std::string& module, const Rope& rope, IndexRope rope_kind,
          CandidateUse candidate_use = CandidateUse::kNone);

  // The attention layer runs these with its own: the first on its input, the second on its
  // normalised query latent.
  const LinearLayer& weights_proj() const { return weights_proj_; }
  const LinearLayer& wq_b() const { return wq_b_; }

  // [max_tokens, index_topk]. It holds until the next indexer runs.
  const Tensor& selection() const { return selection_; }

  // After both projections. Returns the selection, [T, index_topk].
  Tensor Select(const Pass& pass, const PagedCache& keys) const;

 private:
  Rope rope_;
  IndexRope rope_kind_;
  CandidateUse candidate_use_;
  LinearLayer weights_proj_, wq_b_;
  Tensor selection_;
  Tensor candidates_;  // All indexers share them.
};

}  // namespace hadal
