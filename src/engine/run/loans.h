// Lends an expert store the device memory that is idle: what only large steps use, and the pages
// and rings that no sequence has had yet. It takes each part back before its first use.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "cache/cache_store.h"
#include "engine/run/memory_plan.h"

namespace hadal {

class Loans {
 public:
  // Once scratch, activations and cache are allocated. Borrows `plan` and `cache`.
  Loans(Backend& backend, const Model& model, const MemoryPlan& plan, const CacheStore& cache);

  // For ExpertStoreSpec::loans.
  std::vector<std::span<std::byte>> Ranges() const;

  // Before anything that uses these is enqueued.
  void UsePage(ExpertStore& store, int page);
  void UseSlot(ExpertStore& store, int slot);
  void UseFor(ExpertStore& store, const Step& step);

 private:
  std::vector<std::span<std::byte>> Pages(int count) const;
  std::vector<std::span<std::byte>> Rings(int count) const;
  // Of what is lent, by a step of kStepSizes[size]; after the last, by a step of any size.
  std::vector<std::span<std::byte>> NeededBy(size_t size) const;

  const MemoryPlan& plan_;
  const CacheStore& cache_;
  // The working memory that steps of each of kStepSizes leave idle.
  std::array<std::vector<std::span<std::byte>>, kStepSizes.size()> beyond_;
  size_t step_size_ = 0;  // As for NeededBy: the largest since memory was last lent.
  int used_pages_ = 0;
  int used_slots_ = 0;
};

}  // namespace hadal
