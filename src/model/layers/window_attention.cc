#include "model/layers/window_attention.h"

#include <fmt/core.h>

#include <string>

#include "backend/side_queue.h"

namespace hadal {

WindowAttention::WindowAttention(Builder& builder, const LayerSpec& layer,
                                 const Suppliers& suppliers)
    : exchange_(&builder.exchange()),
      window_(builder.config().v4.sliding_window),
      normalizes_queries_(builder.family().window.normalizes_queries),
      rounds_output_(builder.config().v41.rounds_attention_output && builder.RoundsAsInTraining()),
      follows_experts_(builder.config().moe.n_routed_experts > 0 &&
                       layer.index > builder.config().moe.first_k_dense_replace) {
  const ModelConfig& config = builder.config();
  const V4Config& v4 = config.v4;
  const std::string prefix = layer.name + ".attn.";
  const int d = config.hidden_size;
  const int rank = config.q_lora_rank;
  const int heads_width = config.num_attention_heads * kLatentDim;
  const int groups_width = v4.o_groups * v4.o_lora_rank;

  const MatrixPart wo_b = {prefix + "wo_b", d, groups_width};
  const int granule = builder.weights().Granule(wo_b, MatrixRole::kBranchOutput);
  cut_ = builder.CutHeads(
      fmt::format("{} output groups of {} in blocks of {}", v4.o_groups, v4.o_lora_rank, granule),
      [&](int ways) { return v4.o_groups % ways == 0 && groups_width / ways % granule == 0; });
  const Slice heads = cut_.Of(config.num_attention_heads);
  const Slice groups = cut_.Of(v4.o_groups);

  rope_ =
      builder.Rotary(layer.kind == LayerKind::kWindow ? config.rope : v4.compress_rope, kRopeDim);
  wq_a_ = {builder.AttentionLinear(prefix + "wq_a", rank, d), builder.Activation("q latent", rank)};
  q_norm_ = builder.RmsNorm(prefix + "q_norm", rank);
  wq_b_ = {builder.AttentionLinear({prefix + "wq_b", heads_width, rank}, heads.Times(kLatentDim)),
           builder.Activation("q", heads.count * kLatentDim)};
  // A drafter's layers project their context at once.
  wkv_ = {builder.AttentionLinear(prefix + "wkv", kLatentDim, d),
          builder.Activation(layer.drafter ? prefix + "kv" : "kv", kLatentDim)};
  kv_norm_ = builder.RmsNorm(prefix + "kv_norm", kLatentDim);
  sinks_ = builder.weights().Floats(
               {prefix + "attn_sink", {config.num_attention_heads}, {.deviation = 1}}) +
           heads.first;
  heads_ = builder.Activation("heads", heads.count * kLatentDim);
  wo_a_ = {builder.weights().Grouped(prefix + "wo_a", v4.o_groups, groups, v4.o_lora_rank,
                                     heads_width / v4.o_groups, MatrixUse::kPlain),
           builder.Activation("output groups", groups.count * v4.o_lora_rank)};
  NoteFormat(wo_a_.weight, builder.layer_plan().attention_formats);
  wo_b_ = builder.AttentionLinear(wo_b, groups.Times(v4.o_lora_rank), MatrixRole::kBranchOutput);
  recent_ = builder.caches().Ring(
      {.name = prefix + "window",
       .format = builder.ChooseCacheFormat(builder.family().window.window_format),
       .width = kLatentDim,
       .history = window_ - 1,
       .drafter = layer.drafter});
  if (layer.entries_from == layer.index) {
    DeclareEntries(builder, layer);
  } else if (layer.entries_from) {
    const WindowAttention& supplier = suppliers(*layer.entries_from);
    entries_ = builder.caches().Share(supplier.entries_);
    if (layer.selection_from == layer.index) keys_ = builder.caches().Share(supplier.keys_);
  }
  if (layer.selection_from == layer.index) {
    DeclareSelection(builder, layer);
  } else if (layer.selection_from) {
    selection_ = suppliers(*layer.selection_from).selection_;
  }
}

void WindowAttention::DeclareEntries(Builder& builder, const LayerSpec& layer) {
  const WindowTraits& traits = builder.family().window;
  const PoolDeclaration entries = {.name = layer.name + ".attn.compressor",
                                   .format = builder.ChooseCacheFormat(traits.entry_format),
                                   .width = kLatentDim,
                                   .ratio = builder.config().v4.compress_ratios[layer.index],
                                   .top_k = layer.selection_from ? builder.config().index_topk : 0};
  entries_ = &compressor_.emplace(builder, entries, rope_).cache();
  if (!layer.selection_from) return;
  PoolDeclaration keys = {.name = layer.name + ".attn.indexer",
                          .format = builder.ChooseCacheFormat(traits.key_format),
                          .width = kIndexDim,
                          .ratio = entries.ratio};
  if (traits.keys_from_entries) {
    keys_ = &entry_keys_.emplace(builder, keys, rope_).cache();
  } else {
    keys.name += ".compressor";
    keys_ = &index_compressor_.emplace(builder, keys, rope_).cache();
  }
}

void WindowAttention::DeclareSelection(Builder& builder, const LayerSpec& layer) {
  const int chooser = builder.config().v41.candidate_source_layer_id;
  const CandidateUse use = chooser < 0 || layer.index < chooser ? CandidateUse::kNone
                           : layer.index == chooser             ? CandidateUse::kChoose
                                                                : CandidateUse::kKeepTo;
  indexer_.emplace(builder, layer.name + ".attn.indexer", entries_->ratio, rope_,
                   IndexRope::kInterleavedLast, use);
  selection_ = indexer_->selection();
}

void WindowAttention::Apply(const Pass& pass, const Tensor& x, WindowMode mode,
                            Entries entries) const {
  ProjectInput(pass, x, entries);
  if (compressor_ && entries == Entries::kStore) Fork(pass.backend, [&] { StoreEntries(pass); });
  ProjectQueries(pass, pass.Rows(wq_a_.out), q_norm_, wq_b_,
                 indexer_ && Selects(pass) ? &*indexer_ : nullptr, keys_);
  WindowAttentionArgs args = StoreArguments(pass, mode);
  args.q = pass.Rows(wq_b_.out);
  args.sinks = sinks_;
  args.out = pass.Rows(heads_);
  args.normalizes_queries = normalizes_queries_;
  args.rounds_output = rounds_output_;
  args.reads_earlier_layer = follows_experts_ && !compressor_ && !indexer_;
  if (entries_ != nullptr) args.compressed = *entries_;
  if (Selects(pass)) args.selection = pass.Rows(selection_);
  pass.backend.WindowAttention(pass.batch, args);

  const Tensor groups = pass.Rows(wo_a_.out);
  Project(pass.backend, args.out, {}, {.weight = wo_a_.weight, .out = groups});
  exchange_->ProjectHeads(pass, cut_, groups, {.weight = wo_b_, .out = x});
}

void WindowAttention::StoreOnlyEntries(const Pass& pass, const Tensor& x) const {
  if (!compressor_) return;
  Projections of_input(pass);
  AddEntryProjections(of_input);
  of_input.Run(x);
  StoreEntries(pass);
}

void WindowAttention::ClearWindow(Backend& backend, int slot) const {
  backend.Zero(static_cast<std::byte*>(recent_->data) + slot * recent_->slot_bytes(),
               recent_->slot_bytes());
}

void WindowAttention::StoreContext(const Pass& pass) const {
  pass.backend.WindowAttention(pass.batch, StoreArguments(pass, WindowMode::kStoreOnly));
}

void WindowAttention::StoreEntries(const Pass& pass) const {
  if (entry_keys_) return entry_keys_->Store(pass, *compressor_);
  compressor_->Store(pass);
  if (index_compressor_) index_compressor_->Store(pass);
}

void WindowAttention::AddEntryProjections(Projections& of_input) const {
  if (compressor_) compressor_->AddProjections(of_input);
  if (index_compressor_) index_compressor_->AddProjections(of_input);
}

bool WindowAttention::Selects(const Pass& pass) const {
  return entries_ != nullptr && Indexer::MustChoose(pass, *entries_, selection_);
}

void WindowAttention::ProjectInput(const Pass& pass, const Tensor& x, Entries entries) const {
  Projections of_input(pass);
  of_input.Add(wq_a_);
  of_input.Add(wkv_);
  if (entries == Entries::kStore) AddEntryProjections(of_input);
  if (indexer_ && Selects(pass)) of_input.Add(indexer_->weights_proj());
  of_input.Run(x);
}

WindowAttentionArgs WindowAttention::StoreArguments(const Pass& pass, WindowMode mode) const {
  return {.mode = mode,
          .kv = pass.Rows(wkv_.out),
          .kv_norm = kv_norm_,
          .rope = rope_,
          .window = window_,
          .recent = *recent_};
}

}  // namespace hadal
