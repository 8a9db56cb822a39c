#include "model/layers/indexer.h"

#include "backend/side_queue.h"

namespace hadal {

Indexer::Indexer(Builder& builder, const std::string& module, int ratio, const Rope& rope,
                 IndexRope rope_kind, CandidateUse candidate_use)
    : rope_(rope), rope_kind_(rope_kind), candidate_use_(candidate_use) {
  const ModelConfig& config = builder.config();
  const int heads = config.index_n_heads;
  weights_proj_ = {builder.weights().Linear(module + ".weights_proj", heads, config.hidden_size,
                                            MatrixRole::kUnquantized),
                   builder.Activation("index weights", heads, DType::kF32)};
  wq_b_ = {builder.AttentionLinear(module + ".wq_b", heads * kIndexDim, config.q_lora_rank),
           builder.Activation("index q", heads * kIndexDim)};
  selection_ = builder.Activation("selection", config.index_topk, DType::kI32);
  LayerPlan& plan = builder.layer_plan();
  plan.unselected_tokens = int64_t{config.index_topk} * ratio;
  for (const LinearLayer* layer : {&weights_proj_, &wq_b_}) {
    plan.indexer_bytes += static_cast<int64_t>(builder.backend().MatrixBytes(layer->weight.shape));
  }
  if (candidate_use != CandidateUse::kNone) {
    candidates_ = builder.Activation("candidates", config.v41.candidate_topk_blocks, DType::kI32);
  }
}

void Indexer::Select(const Pass& pass, const PagedCache& keys) const {
  pass.backend.SelectEntries(pass.batch, {.q = pass.Rows(wq_b_.out),
                                          .weights = pass.Rows(weights_proj_.out),
                                          .rope = rope_,
                                          .rope_kind = rope_kind_,
                                          .keys = keys,
                                          .selection = pass.Rows(selection_),
                                          .candidate_use = candidate_use_,
                                          .candidates = pass.Rows(candidates_)});
}

void ProjectQueries(const Pass& pass, const Tensor& latent, const Norm& norm,
                    const LinearLayer& queries, const Indexer* indexer, const PagedCache* keys) {
  Projections of_latent(pass);
  of_latent.Add(queries);
  // With few tokens, selecting takes longer than reading the larger matrix, and needs little
  // memory.
  if (indexer != nullptr && pass.batch.num_tokens <= kMaxDecodeRows) {
    const LinearLayer& own = indexer->wq_b();
    Project(pass.backend, latent, norm, {.weight = own.weight, .out = pass.Rows(own.out)});
    Join(pass.backend);
    Fork(pass.backend, [&] { of_latent.Run(latent, norm); });
    indexer->Select(pass, *keys);
    return Join(pass.backend);
  }
  if (indexer != nullptr) of_latent.Add(indexer->wq_b());
  of_latent.Run(latent, norm);
  Join(pass.backend);
  if (indexer != nullptr) indexer->Select(pass, *keys);
}

}  // namespace hadal
