// Hands out the indices of a fixed range: pages, slots or snapshots.
#pragma once

#include <cstdint>
#include <vector>

#include "base/error.h"

namespace hadal {

// Reuses returned indices before it takes new ones, and takes new ones in ascending order, so
// memory that is committed on first use stays as small as the load allows.
class IndexPool {
 public:
  IndexPool(int32_t first, int32_t size) : next_(first), end_(first + size), size_(size) {}

  int32_t num_free() const { return end_ - next_ + static_cast<int32_t>(returned_.size()); }
  int32_t num_used() const { return size_ - num_free(); }

  int32_t Take() {
    HADAL_CHECK(num_free() > 0);
    if (returned_.empty()) return next_++;
    const int32_t index = returned_.back();
    returned_.pop_back();
    return index;
  }

  void Return(int32_t index) {
    HADAL_CHECK(num_used() > 0 && index < next_, "index {}", index);
    returned_.push_back(index);
  }

 private:
  int32_t next_;
  int32_t end_;
  int32_t size_;
  std::vector<int32_t> returned_;
};

}  // namespace hadal
