#include "engine/schedule/prompt_order.h"

#include <algorithm>
#include <tuple>

namespace hadal {
namespace {

// Steps in a row that may go to others: of its own priority, and of a higher one.
constexpr int kMostPassesByEquals = 2;
constexpr int kMostPassesByBetters = 32;

constexpr size_t kMostOrdered = 1024;

}  // namespace

PromptOrder::PromptOrder(std::vector<Sequence*> prompts, const Siblings& siblings)
    : order_(std::move(prompts)) {
  if (order_.empty()) return;
  oldest_ = std::ranges::min(order_, {}, [](const Sequence* one) { return one->turn.number; });
  oldest_urgent_ = std::ranges::min(order_, {}, [](const Sequence* one) {
    return std::pair(one->request().priority, one->turn.number);
  });
  const auto end = order_.begin() + std::min(order_.size(), kMostOrdered);
  std::ranges::partial_sort(order_, end, {}, [&](const Sequence* one) {
    const bool overdue = IsOverdue(*one);
    return std::tuple(!overdue, overdue ? 0 : one->request().priority,
                      overdue ? 0 : siblings.Of(*one), overdue ? 0 : one->TokensToCompute(),
                      one->turn.number);
  });
  order_.erase(end, order_.end());
}

bool PromptOrder::IsOverdue(const Sequence& sequence) const {
  if (&sequence == oldest_urgent_) return sequence.turn.passed_over >= kMostPassesByEquals;
  return &sequence == oldest_ && sequence.turn.passed_over >= kMostPassesByBetters;
}

void PromptOrder::Served(std::span<Sequence* const> served) {
  if (served.empty()) return;
  ++oldest_->turn.passed_over;
  if (oldest_urgent_ != oldest_) ++oldest_urgent_->turn.passed_over;
  for (Sequence* sequence : served) sequence->turn.passed_over = 0;
}

}  // namespace hadal
