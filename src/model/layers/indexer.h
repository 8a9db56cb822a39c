// The query side of the lightning indexer, from V3.2 on: it chooses the cache entries that each
// token attends to. The attention layer makes the keys.
#pragma once

#include <string>

#include "model/builder.h"
#include "model/layers/projections.h"

namespace hadal {

class Indexer {
 public:
  // An entry stands for `ratio` tokens.
  Indexer(Builder& builder, const std::string& module, int ratio, const Rope& rope,
          IndexRope rope_kind, CandidateUse candidate_use = CandidateUse::kNone);

  // The attention layer runs these with its own: the first on its input, the second on its
  // normalised query latent.
  const LinearLayer& weights_proj() const { return weights_proj_; }
  const LinearLayer& wq_b() const { return wq_b_; }

  // [max_tokens, index_topk]. It holds until the next indexer runs.
  const Tensor& selection() const { return selection_; }

  // Whether a token of the pass may see more entries than it can select. If not, it attends to all
  // of them, and neither the projections nor Select() need run.
  static bool MustChoose(const Pass& pass, const PagedCache& entries, const Tensor& selection) {
    return !selection.absent() &&
           entries.VisibleEntries(pass.batch.position_limit - 1) > selection.cols;
  }

  // After both projections.
  void Select(const Pass& pass, const PagedCache& keys) const;

 private:
  Rope rope_;
  IndexRope rope_kind_;
  CandidateUse candidate_use_;
  LinearLayer weights_proj_, wq_b_;
  Tensor selection_;
  Tensor candidates_;  // All indexers share them.
};

// Projects norm(latent) to the attention's `queries` and, given an indexer, lets it select among
// `keys`. Joins what was forked before, which may be storing those keys.
void ProjectQueries(const Pass& pass, const Tensor& latent, const Norm& norm,
                    const LinearLayer& queries, const Indexer* indexer, const PagedCache* keys);

}  // namespace hadal
