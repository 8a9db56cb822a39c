// Tells a wrong choice of experts from one that rounding may have changed.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/reference/dense.h"

namespace hadal::suite {

inline std::vector<int32_t> Sorted(std::vector<int32_t> ids) {
  std::ranges::sort(ids);
  return ids;
}

// Judges a row's choice of experts by the reference's arguments and logits.
class RoutingJudge {
 public:
  RoutingJudge(const FeedForwardArgs& args, float slack)
      : args_(args),
        logits_(reference::Multiply(reference::Normalized(args.norm, args.x).tensor(),
                                    args.router.gate)),
        slack_(slack) {}

  std::vector<int32_t> Choice(int row) const {
    row %= logits_.size();
    const reference::Routing routing = reference::Route(args_, row, logits_[row]);
    return {routing.experts.begin(), routing.experts.begin() + args_.router.top_k};
  }

  // Whether moving one logit by the slack changes the experts, or their order if only that differs.
  bool IsNearTie(int row, const std::vector<int32_t>& other) const {
    const std::vector<int32_t> choice = Choice(row);
    const bool same_experts = Sorted(choice) == Sorted(other);
    for (float& logit : logits_[row % logits_.size()]) {
      for (const float shift : {-slack_, slack_}) {
        const float original = std::exchange(logit, logit + shift);
        const std::vector<int32_t> moved = Choice(row);
        logit = original;
        if (same_experts ? moved != choice : Sorted(moved) != Sorted(choice)) return true;
      }
    }
    return false;
  }

 private:
  FeedForwardArgs args_;
  reference::Rows logits_;
  float slack_;
};

}  // namespace hadal::suite
