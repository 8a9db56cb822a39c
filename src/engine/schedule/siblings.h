// Counts the running choices of each client's request, so that one with many cannot take every slot
// and page.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "engine/schedule/sequence.h"

namespace hadal {

class Siblings {
 public:
  void Enter(const Sequence& sequence) {
    if (sequence.request().origin != 0) ++num_running_[sequence.request().origin];
  }
  void Leave(const Sequence& sequence) {
    const auto found = num_running_.find(sequence.request().origin);
    if (found != num_running_.end() && --found->second == 0) num_running_.erase(found);
  }

  bool empty() const { return num_running_.empty(); }

  // The others of its origin that are running.
  int Of(const Sequence& sequence) const {
    const auto found = num_running_.find(sequence.request().origin);
    return found == num_running_.end() ? 0 : found->second - (sequence.is_running() ? 1 : 0);
  }

 private:
  std::unordered_map<uint64_t, int> num_running_;
};

}  // namespace hadal
