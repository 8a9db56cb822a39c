// Whose prompt a step computes first. Higher priorities go first, then those with the fewest
// running siblings, and then the shortest prompt, so that none waits behind a long one. The oldest
// gets some steps whatever comes, so none starves.
#pragma once

#include <span>
#include <vector>

#include "engine/schedule/sequence.h"
#include "engine/schedule/siblings.h"

namespace hadal {

class PromptOrder {
 public:
  // `prompts` are the sequences that have tokens to compute.
  PromptOrder(std::vector<Sequence*> prompts, const Siblings& siblings);

  // Only the first of a long queue.
  std::span<Sequence* const> sequences() const { return order_; }
  // Nothing else should take the pages that such a sequence waits for.
  bool IsOverdue(const Sequence& sequence) const;

  // These sequences got a chunk.
  void Served(std::span<Sequence* const> served);

 private:
  std::vector<Sequence*> order_;
  Sequence* oldest_ = nullptr;
  Sequence* oldest_urgent_ = nullptr;  // Among those of the highest priority.
};

}  // namespace hadal
