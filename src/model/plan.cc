#include "model/plan.h"

#include <algorithm>

namespace hadal {

int RingPlan::PositionsToResume(int length) const {
  return std::min(length, history + length % group);
}

std::string_view NameOf(DrafterKind kind) {
  switch (kind) {
    case DrafterKind::kMtp:
      return "MTP";
    case DrafterKind::kDspark:
      return "DSpark";
    case DrafterKind::kNone:
      break;
  }
  return "none";
}

std::string_view NameOf(LayerKind kind) {
  switch (kind) {
    case LayerKind::kGqa:
      return "GQA";
    case LayerKind::kMla:
      return "MLA";
    case LayerKind::kSparseMla:
      return "sparse MLA";
    case LayerKind::kWindow:
      return "window";
    case LayerKind::kCsa:
      return "CSA";
    case LayerKind::kSharedCsa:
      return "shared CSA";
    case LayerKind::kHca:
      break;
  }
  return "HCA";
}

int64_t ModelPlan::PageBytes() const {
  int64_t bytes = 0;
  for (const PoolPlan& pool : pools) bytes += pool.page_bytes;
  return bytes;
}

int64_t ModelPlan::SlotBytes() const {
  int64_t bytes = 0;
  for (const RingPlan& ring : rings) bytes += ring.slot_bytes();
  return bytes;
}

int64_t ModelPlan::WeightBytesRead(int64_t context) const {
  int64_t bytes = step_weight_bytes;
  for (const LayerPlan& layer : layers) {
    if (!layer.drafter && context <= layer.unselected_tokens) bytes -= layer.indexer_bytes;
  }
  return bytes;
}

int64_t ModelPlan::CacheBytesRead(int64_t context) const {
  int64_t bytes = 0;
  for (const PoolPlan& pool : pools) {
    if (pool.drafter) continue;
    const int64_t entries = context / pool.ratio;
    bytes += pool.readers * pool.entry_bytes *
             (pool.top_k > 0 ? std::min<int64_t>(entries, pool.top_k) : entries);
  }
  for (const RingPlan& ring : rings) {
    if (ring.drafter) continue;
    // A compressor reads its rows once for each group.
    bytes += ring.entry_bytes * std::min<int64_t>(context, ring.history + ring.group) / ring.group;
  }
  return bytes;
}

}  // namespace hadal
