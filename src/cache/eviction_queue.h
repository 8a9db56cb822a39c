// The order in which cached things are given up.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <map>

namespace hadal {

// The lowest goes first.
struct Priority {
  int64_t value = 0;
  uint64_t stamp = 0;  // Unique; the older use goes first among equals.

  auto operator<=>(const Priority&) const = default;
};

// GreedyDual (Young, 1994): a thing is worth the cost of making it again, plus the worth of the
// latest victim at the time of its last use. Equal things thus leave in the order of their last
// use, while a long conversation outlasts many rounds of short requests and still ages out.
class PriorityClock {
 public:
  // The cost is that of attention, quadratic in the length of the sequence.
  Priority OnUse(int64_t sequence_pages) {
    return {floor_ + sequence_pages * sequence_pages, ++uses_};
  }
  void OnEviction(Priority victim) { floor_ = std::max(floor_, victim.value); }

 private:
  int64_t floor_ = 0;
  uint64_t uses_ = 0;
};

template <typename T>
using EvictionQueue = std::map<Priority, T*>;

}  // namespace hadal
