// Notices that a reply has begun to repeat itself. One thread at a time may use it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace hadal {

// A loop is one pattern of tokens, `min_count` times in a row.
struct LoopRule {
  int min_pattern_size = 1;
  int max_pattern_size = 0;  // 0: nothing is a loop.
  int min_count = 2;
};

class LoopDetector {
 public:
  explicit LoopDetector(const LoopRule& rule);

  // Takes the reply so far, once after each token, in time linear in `max_pattern_size`.
  void Update(std::span<const int32_t> tokens);
  bool found() const { return found_; }

 private:
  LoopRule rule_;
  // Entry p: how many of the latest tokens equal the one p places before them.
  std::vector<int64_t> matches_;
  bool found_ = false;
};

}  // namespace hadal
