// What a model will need and read, known from its config and its tensors' headers alone.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "backend/batch.h"
#include "backend/expert_store.h"
#include "checkpoint/stored_matrix.h"
#include "model/layer_spec.h"

namespace hadal {

// A PagedCache. A page holds the same kPageTokens positions in every pool.
struct PoolPlan {
  std::string name;
  CacheFormat format = CacheFormat::kF32;
  int64_t page_bytes = 0;
  int64_t entry_bytes = 0;
  int ratio = 1;    // Tokens in an entry.
  int top_k = 0;    // The most entries that a token reads; 0: all.
  int readers = 1;  // The layers that read it.
  bool drafter = false;
  // Ranks may cut an entry's keys, and likewise its values, into equal parts. This one has `part`.
  int ways = 1;
  int part = 0;
};

// A sequence's rings let it go on from any of this many latest positions.
inline constexpr int kRingSlack = 32;
// And from the edge of a page among this many, so a prompt's last page needs no step of its own.
inline constexpr int kEdgeSlack = kRingSlack + kPageTokens;

// One layer's RingCache: [slots, capacity, entry_bytes].
struct RingPlan {
  std::string name;
  CacheFormat format = CacheFormat::kF32;
  int64_t entry_bytes = 0;
  int capacity = 0;  // These two are its RingOrder.
  int edge_rows = 0;
  int history = 0;  // Positions that a token reads before its own group.
  int group = 1;    // A compressor's ratio; 1 for a window.
  bool drafter = false;

  int64_t slot_bytes() const { return capacity * entry_bytes; }
  // How many of its latest positions a sequence needs, to go on after `length` tokens.
  int PositionsToResume(int length) const;
};

enum class DrafterKind {
  kNone,
  kMtp,  // Its cache entry at position t depends on token t + 1 too.
  kDspark,
};

std::string_view NameOf(DrafterKind kind);

struct DrafterPlan {
  DrafterKind kind = DrafterKind::kNone;
  int max_drafts = 0;
  // Model::Draft runs this many rows for each sequence, and they count against `max_tokens`. Its
  // `position_limit` must be at least length + max(num_drafts, rows_per_sequence). MTP stores
  // entries below position length + num_drafts - 1, and DSpark stores none.
  int rows_per_sequence = 0;
  bool rates_drafts = false;  // It writes SlotProgress::confidences.
};

struct LayerPlan {
  std::string name;  // The prefix of its tensors, such as "model.layers.3".
  LayerKind kind = LayerKind::kMla;
  bool drafter = false;
  // The distinct formats of each part's projections. A dense layer has only `shared_formats`.
  std::vector<WeightFormat> attention_formats;
  std::vector<WeightFormat> expert_formats;
  std::vector<WeightFormat> shared_formats;
  int n_routed_experts = 0;
  int held_experts = 0;      // Of those, the ones that this rank has all or a slice of.
  int64_t expert_bytes = 0;  // Of one routed expert, or of this rank's slice.
  bool fused = false;        // The shared experts run among the routed ones.
  std::string unfused_reason;
  // A step reads the indexer's query weights only in a context of over `unselected_tokens`.
  int64_t indexer_bytes = 0;
  int64_t unselected_tokens = 0;
};

struct ModelPlan {
  int64_t weight_bytes = 0;  // On the device. These two leave out the experts of a store.
  int64_t host_weight_bytes = 0;
  int64_t disk_table_bytes = 0;  // Engram's, which need no memory. Ranks share them.
  int64_t activation_bytes = 0;
  std::vector<PoolPlan> pools;
  std::vector<RingPlan> rings;
  std::vector<LayerPlan> layers;           // The drafter's come last.
  std::vector<StoredLayer> stored_layers;  // Without their sources.
  DrafterPlan drafter;
  std::vector<std::string> sharding_notes;  // Where ranks divide the model otherwise than asked.

  // The weights that every decode step reads: all but routed experts, lookup tables and the
  // drafter.
  int64_t step_weight_bytes = 0;
  // If not 0, the upper layers can leave out tokens that lie this far before any that is needed.
  int tail_tokens = 0;
  int64_t head_elements = 0;  // Of this rank's part of the output head.

  int64_t PageBytes() const;  // Over all pools.
  int64_t SlotBytes() const;  // Over all rings.
  // The cache that one decoded token reads when it sees `context` positions, without the drafter's.
  int64_t CacheBytesRead(int64_t context) const;
  // step_weight_bytes, less the indexers that have nothing to choose in this context.
  int64_t WeightBytesRead(int64_t context) const;
};

}  // namespace hadal
