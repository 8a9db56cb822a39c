#include "engine/run/loans.h"

#include <algorithm>

namespace hadal {

Loans::Loans(Backend& backend, const Model& model, const MemoryPlan& plan, const CacheStore& cache)
    : plan_(plan), cache_(cache) {
  const StepLimits& limits = plan.limits;
  for (size_t i = 0; i < kStepSizes.size(); ++i) {
    // A kernel may load a whole tile past the last row.
    const int rows =
        std::max(kStepSizes[i] + limits.max_decode_rows, limits.max_sequences * kMaxDecodeRows) +
        kPageTokens;
    beyond_[i] = model.ActivationsBeyond(rows);
    beyond_[i].push_back(backend.ScratchBeyond(plan.step_scratch_bytes[i]));
  }
}

// Both lists have the ends of the same buffers.
std::vector<std::span<std::byte>> Loans::NeededBy(size_t size) const {
  std::vector<std::span<std::byte>> ranges = beyond_[0];
  if (size == kStepSizes.size()) return ranges;
  for (std::span<std::byte>& range : ranges) {
    for (const std::span<std::byte> idle : beyond_[size]) {
      if (idle.data() + idle.size() != range.data() + range.size()) continue;
      range = range.first(range.size() - std::min(idle.size(), range.size()));
      break;
    }
  }
  return ranges;
}

std::vector<std::span<std::byte>> Loans::Pages(int count) const {
  std::vector<std::span<std::byte>> ranges;
  for (void* const pool : cache_.pools()) {
    ranges.emplace_back(static_cast<std::byte*>(pool),
                        count * plan_.layout.page_bytes[ranges.size()]);
  }
  return ranges;
}

std::vector<std::span<std::byte>> Loans::Rings(int count) const {
  std::vector<std::span<std::byte>> ranges;
  for (void* const rings : cache_.rings()) {
    const auto& ring = plan_.layout.rings[ranges.size()];
    ranges.emplace_back(static_cast<std::byte*>(rings), count * ring.slot_bytes());
  }
  return ranges;
}

std::vector<std::span<std::byte>> Loans::Ranges() const {
  std::vector<std::span<std::byte>> ranges = beyond_[0];
  for (const auto& some :
       {Pages(plan_.cache.num_pages + kReservedPages), Rings(plan_.limits.max_sequences + 1)}) {
    ranges.insert(ranges.end(), some.begin(), some.end());
  }
  return ranges;
}

// New pages and slots are handed out in ascending order.
void Loans::UsePage(ExpertStore& store, int page) {
  if (page < used_pages_) return;
  used_pages_ = page + 1;
  store.Reclaim(Pages(used_pages_));
}

void Loans::UseSlot(ExpertStore& store, int slot) {
  if (slot < used_slots_) return;
  used_slots_ = slot + 1;
  store.Reclaim(Rings(used_slots_));
}

void Loans::UseFor(ExpertStore& store, const Step& step) {
  int page = 0;
  for (const PageUpdate& update : step.page_updates)
    page = std::max(page, std::ranges::max(update.pages));
  UsePage(store, page);
  UseSlot(store, kIdleSlot);
  for (const SlotStart& start : step.starts) UseSlot(store, start.slot);

  int tokens = step.num_prefill_tokens();
  for (const GroupLoad& group : step.groups) tokens = std::max(tokens, group.num_prefill_tokens);
  const size_t size = std::ranges::lower_bound(kStepSizes, tokens) - kStepSizes.begin();
  // Memory goes back only when prompts are over, since a long one's chunks may differ in size.
  if (size > step_size_) store.Reclaim(NeededBy(step_size_ = size));
  if (size == 0 && std::exchange(step_size_, 0) > 0) store.Lend(beyond_[0]);
}

}  // namespace hadal
