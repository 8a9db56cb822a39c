#include "model/layers/mla_attention.h"

#include <fmt/core.h>

#include <cmath>
#include <string>

#include "backend/side_queue.h"

namespace hadal {
namespace {

constexpr int kQueryDim = kNopeDim + kRopeDim;
constexpr float kIndexNormEps = 1e-6F;

LatentUp DeclareLatentUp(Builder& builder, const std::string& prefix, Slice heads) {
  const auto declare = [&](const char* name, int rows, int cols, MatrixUse use) {
    const Matrix matrix = builder.weights().Grouped(
        prefix + name, builder.config().num_attention_heads, heads, rows, cols, use);
    NoteFormat(matrix, builder.layer_plan().attention_formats);
    return matrix;
  };
  if (!builder.weights().source().HasPrefix(prefix + "k_b_proj.").value_or(false)) {
    return {.whole = declare("kv_b_proj", 2 * kNopeDim, kLatentDim, MatrixUse::kLatentUp)};
  }
  return {.keys = declare("k_b_proj", kLatentDim, kNopeDim, MatrixUse::kLatentKeys),
          .values = declare("v_b_proj", kNopeDim, kLatentDim, MatrixUse::kPlain)};
}

}  // namespace

MlaAttention::MlaAttention(Builder& builder, const LayerSpec& layer)
    : exchange_(&builder.exchange()),
      rope_(builder.Rotary(builder.config().rope, kRopeDim)),
      scale_(static_cast<float>(builder.config().rope.softmax_boost / std::sqrt(kQueryDim))) {
  const ModelConfig& config = builder.config();
  const std::string prefix = layer.name + ".self_attn.";
  const int d = config.hidden_size;
  const int all_heads = config.num_attention_heads;
  const int rank = config.q_lora_rank;

  const MatrixPart q = {prefix + (rank > 0 ? "q_b_proj" : "q_proj"), all_heads * kQueryDim,
                        rank > 0 ? rank : d};
  const MatrixPart o = {prefix + "o_proj", d, all_heads * kNopeDim};
  const int granule = builder.weights().Granule(q);
  const int o_granule = builder.weights().Granule(o, MatrixRole::kBranchOutput);
  cut_ = builder.CutHeads(
      fmt::format(
          "{} heads and query rows in blocks of {}{}", all_heads, granule,
          o_granule > kNopeDim ? fmt::format(", and outputs in blocks of {}", o_granule) : ""),
      [&](int ways) {
        return all_heads % ways == 0 && q.rows / ways % granule == 0 &&
               o.cols / ways % o_granule == 0;
      });
  const Slice heads = cut_.Of(all_heads);

  if (rank > 0) {
    q_a_ = {builder.AttentionLinear(prefix + "q_a_proj", rank, d),
            builder.Activation("q latent", rank)};
    q_norm_ = builder.RmsNorm(prefix + "q_a_layernorm", rank);
  }
  q_ = {builder.AttentionLinear(q, heads.Times(kQueryDim)),
        builder.Activation("q", heads.count * kQueryDim)};
  kv_a_ = {builder.AttentionLinear(prefix + "kv_a_proj_with_mqa", kLatentEntryDim, d),
           builder.Activation("kv", kLatentEntryDim)};
  kv_norm_ = builder.RmsNorm(prefix + "kv_a_layernorm", kLatentDim);
  kv_b_ = DeclareLatentUp(builder, prefix, heads);
  o_proj_ = builder.AttentionLinear(o, heads.Times(kNopeDim), MatrixRole::kBranchOutput);
  heads_ = builder.Activation("heads", heads.count * kNopeDim);
  cache_ = builder.caches().Pool({.name = layer.name + ".latent",
                                  .format = builder.ChooseCacheFormat(CacheFormat::kLatentFp8),
                                  .width = kLatentEntryDim,
                                  .top_k = config.index_topk,
                                  .drafter = layer.drafter});
  if (layer.kind == LayerKind::kSparseMla) DeclareIndexer(builder, layer);
}

void MlaAttention::DeclareIndexer(Builder& builder, const LayerSpec& layer) {
  const std::string module = layer.name + ".self_attn.indexer";
  indexer_.emplace(builder, module, 1, rope_, IndexRope::kHalfSplitFirst);
  index_keys_ = {
      .wk = {builder.AttentionLinear(module + ".wk", kIndexDim, builder.config().hidden_size),
             builder.Activation("index k", kIndexDim)},
      .gain = builder.weights().Floats({module + ".k_norm.weight", {kIndexDim}, {.mean = 1}}),
      .bias = builder.weights().Floats({module + ".k_norm.bias", {kIndexDim}}),
      .cache = builder.caches().Pool({.name = layer.name + ".index",
                                      .format = builder.ChooseCacheFormat(CacheFormat::kIndexFp8),
                                      .width = kIndexDim,
                                      .drafter = layer.drafter})};
}

void MlaAttention::AddTo(const Pass& pass, const Tensor& x, const Norm& norm) const {
  ProjectInput(pass, x, norm);
  if (!q_a_.weight.absent()) {
    if (indexer_) Fork(pass.backend, [&] { StoreIndexKeys(pass); });
    ProjectQueries(pass, pass.Rows(q_a_.out), q_norm_, q_, Selects(pass) ? &*indexer_ : nullptr,
                   index_keys_.cache);
  }
  const Tensor selection = Selects(pass) ? pass.Rows(indexer_->selection()) : Tensor{};
  const Tensor heads = pass.Rows(heads_);
  pass.backend.MlaAttention(pass.batch, {.q = pass.Rows(q_.out),
                                         .kv = pass.Rows(kv_a_.out),
                                         .kv_norm = kv_norm_,
                                         .kv_b = kv_b_,
                                         .rope = rope_,
                                         .scale = scale_,
                                         .cache = *cache_,
                                         .selection = selection,
                                         .out = heads});
  exchange_->ProjectHeads(pass, cut_, heads, {.weight = o_proj_, .out = x, .accumulate = true});
}

void MlaAttention::ProjectInput(const Pass& pass, const Tensor& x, const Norm& norm) const {
  const bool low_rank = !q_a_.weight.absent();
  Projections of_input(pass);
  of_input.Add(low_rank ? q_a_ : q_);
  of_input.Add(kv_a_);
  if (indexer_) of_input.Add(index_keys_.wk);
  if (Selects(pass)) of_input.Add(indexer_->weights_proj());
  of_input.Run(x, norm);
}

void MlaAttention::StoreIndexKeys(const Pass& pass) const {
  pass.backend.StoreIndexKeys(pass.batch, {.k = pass.Rows(index_keys_.wk.out),
                                           .gain = index_keys_.gain,
                                           .bias = index_keys_.bias,
                                           .eps = kIndexNormEps,
                                           .rope = rope_,
                                           .cache = *index_keys_.cache});
}

bool MlaAttention::Selects(const Pass& pass) const {
  return indexer_ && Indexer::MustChoose(pass, *cache_, indexer_->selection());
}

}  // namespace hadal
