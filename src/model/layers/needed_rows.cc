#include "model/layers/needed_rows.h"

#include <algorithm>

namespace hadal {

NeededRows::NeededRows(const Pass& whole, int reach)
    : batch_(whole.batch),
      pass_{.backend = whole.backend,
            .batch = batch_,
            .tokens = whole.tokens,
            .count_experts = whole.count_experts,
            .notes = whole.notes} {
  const std::span<const Segment> all = whole.batch.prefills;
  const auto unneeded = [&](size_t i) {
    return std::clamp(whole.notes.needed_from[i] - reach - all[i].first_position, 0,
                      all[i].num_tokens);
  };
  const bool decodes = batch_.num_decode_tokens > 0;
  size_t first = 0;
  size_t end = all.size();
  while (end > 0 && unneeded(end - 1) == all[end - 1].num_tokens) --end;
  while (!decodes && first < end && unneeded(first) == all[first].num_tokens) ++first;
  // Only a lone prompt can lose its start, since its offsets then still count from 0.
  const int trimmed = !decodes && end - first == 1 ? unneeded(first) : 0;
  const int start = decodes || first == end ? 0 : all[first].first_row;

  batch_.num_tokens = batch_.num_decode_tokens;
  for (size_t i = 0; i < all.size(); ++i) {
    const bool runs = i >= first && i < end;
    if (!runs || trimmed > 0) cut_slots_.push_back(all[i].slot);
    if (!runs) continue;
    prefills_.push_back({all[i].slot, batch_.num_tokens, all[i].num_tokens - trimmed,
                         all[i].first_position + trimmed});
    batch_.num_tokens += prefills_.back().num_tokens;
  }
  batch_.prefills = prefills_;
  batch_.offsets += start;
  pass_.first_row = start + trimmed;
  for (const int32_t** values : {&batch_.slots, &batch_.positions, &pass_.tokens,
                                 &pass_.notes.tape_rows, &pass_.notes.idle_rows}) {
    if (*values != nullptr) *values += pass_.first_row;
  }
}

}  // namespace hadal
