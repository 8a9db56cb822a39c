// The attention of V4 and V4.1: a sliding window, and in most layers compressed entries as well.
#pragma once

#include <functional>
#include <optional>

#include "model/builder.h"
#include "model/layers/compressor.h"
#include "model/layers/indexer.h"
#include "model/layers/projections.h"

namespace hadal {

class WindowAttention {
 public:
  // Finds an earlier layer of the stack by its index.
  using Suppliers = std::function<const WindowAttention&(int index)>;

  WindowAttention(Builder& builder, const LayerSpec& layer, const Suppliers& suppliers);

  // Whether Apply makes the layer's compressed entries, if it has any of its own.
  enum class Entries { kStore, kStored };

  // Replaces `x`, [T, d] act, with Attention(x). `mode` is kCausal or kBlock.
  void Apply(const Pass& pass, const Tensor& x, WindowMode mode, Entries entries) const;
  void StoreOnlyEntries(const Pass& pass, const Tensor& x) const;
  void ClearWindow(Backend& backend, int slot) const;

  // A drafter's layer stores window entries from this projection, and attends to nothing.
  void AddContextProjection(Projections& of_context) const { of_context.Add(wkv_); }
  void StoreContext(const Pass& pass) const;

 private:
  void DeclareEntries(Builder& builder, const LayerSpec& layer);
  void DeclareSelection(Builder& builder, const LayerSpec& layer);
  void StoreEntries(const Pass& pass) const;
  void AddEntryProjections(Projections& of_input) const;
  void ProjectInput(const Pass& pass, const Tensor& x, Entries entries) const;
  bool Selects(const Pass& pass) const;
  WindowAttentionArgs StoreArguments(const Pass& pass, WindowMode mode) const;

  const Exchange* exchange_;
  HeadCut cut_;
  int window_;
  bool normalizes_queries_;
  bool rounds_output_;
  bool follows_experts_;  // The layer before has routed ones.
  Rope rope_;
  LinearLayer wq_a_, wq_b_, wkv_, wo_a_;
  Norm q_norm_, kv_norm_;
  const float* sinks_;
  Matrix wo_b_;
  const RingCache* recent_;
  Tensor heads_;
  const PagedCache* entries_ = nullptr;  // These three may be another layer's.
  const PagedCache* keys_ = nullptr;
  Tensor selection_;
  std::optional<Compressor> compressor_;        // If it makes its own entries.
  std::optional<Compressor> index_compressor_;  // Then one of these two makes their keys, if any.
  std::optional<EntryKeys> entry_keys_;
  std::optional<Indexer> indexer_;  // If it makes its own selection.
};

}  // namespace hadal
