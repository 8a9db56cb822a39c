#include "model/layers/indexer.h"

namespace hadal {

Indexer::Indexer(Builder& builder, const std::string& module, const Rope& rope, IndexRope rope_kind,
                 CandidateUse candidate_use)
    : rope_(rope), rope_kind_(rope_kind), candidate_use_(candidate_use) {
  const ModelConfig& config = builder.config();
  const int heads = config.index_n_heads;
  weights_proj_ = {builder.weights().Linear(module + ".weights_proj", heads, config.hidden_size,
                                            MatrixRole::kUnquantized),
                   builder.Activation("index weights", heads, DType::kF32)};
  wq_b_ = {builder.AttentionLinear(module + ".wq_b", heads * kIndexDim, config.q_lora_rank),
           builder.Activation("index q", heads * kIndexDim)};
  selection_ = builder.Activation("selection", config.index_topk, DType::kI32);
  if (candidate_use != CandidateUse::kNone) {
    candidates_ = builder.Activation("candidates", config.v41.candidate_topk_blocks, DType::kI32);
  }
}

Tensor Indexer::Select(const Pass& pass, const PagedCache& keys) const {
  const Tensor selection = pass.Rows(selection_);
  pass.backend.SelectEntries(pass.batch, {.q = pass.Rows(wq_b_.out),
                                          .weights = pass.Rows(weights_proj_.out),
                                          .rope = rope_,
                                          .rope_kind = rope_kind_,
                                          .keys = keys,
                                          .selection = selection,
                                          .candidate_use = candidate_use_,
                                          .candidates = pass.Rows(candidates_)});
  return selection;
}

}  // namespace hadal
