#include "server/loop_detector.h"

#include <algorithm>

namespace hadal {

LoopDetector::LoopDetector(const LoopRule& rule)
    : rule_(rule), matches_(rule.max_pattern_size + 1) {}

void LoopDetector::Update(std::span<const int32_t> tokens) {
  const int64_t last = std::ssize(tokens) - 1;
  const int64_t longest = std::min<int64_t>(rule_.max_pattern_size, last);
  for (int64_t size = rule_.min_pattern_size; size <= longest; ++size) {
    matches_[size] = tokens[last] == tokens[last - size] ? matches_[size] + 1 : 0;
    if (matches_[size] >= size * (rule_.min_count - 1)) found_ = true;
  }
}

}  // namespace hadal
