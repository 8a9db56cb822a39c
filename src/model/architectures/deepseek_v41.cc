// V4.1, as changes to V4: layers share compressed entries and selections, mHC is delayed, and some
// layers have Engram tables.
#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "model/architectures/family.h"

namespace hadal {
namespace {

void DescribeV41Layer(const ModelConfig& config, LayerSpec& layer) {
  layer.kind = LayerKind::kWindow;
  if (layer.drafter || config.v4.compress_ratios[layer.index] == 0) return;
  const auto nearest = [&](const std::vector<int>& sources) {
    return *(std::ranges::upper_bound(sources, layer.index) - 1);
  };
  layer.kind = LayerKind::kSharedCsa;
  layer.entries_from = nearest(config.v41.kv_source_layer_ids);
  layer.selection_from = nearest(config.v41.index_source_layer_ids);
}

std::string StoredV41Name(const Checkpoint& checkpoint, std::string name) {
  if (checkpoint.Contains(name)) return name;
  constexpr std::array<std::pair<std::string_view, std::string_view>, 2> kRenamed = {
      {{".markov_w1.", ".embed."}, {".markov_w2.", ".head."}}};
  for (const auto& [in_v4, in_v41] : kRenamed) {
    if (const size_t at = name.find(in_v4); at != std::string::npos) {
      name.replace(at, in_v4.size(), in_v41);
    }
  }
  return kV4Family.stored_name(checkpoint, std::move(name));
}

// V4's is a constant, so it is there before any initialiser runs.
Family DeriveV41Family() noexcept {
  Family family = kV4Family;
  family.window = {.window_format = CacheFormat::kWindowFp8,
                   .entry_format = CacheFormat::kEntryFp4,
                   .key_format = CacheFormat::kKeyFp4,
                   .normalizes_queries = false,
                   .keys_from_entries = true,
                   .delays_pre_weights = true};
  family.describe_layer = DescribeV41Layer;
  family.stored_name = StoredV41Name;
  return family;
}

}  // namespace

const Family kV41Family = DeriveV41Family();

}  // namespace hadal
