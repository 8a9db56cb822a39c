// A constraint for a vocabulary of four tokens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/portable.h"
#include "base/token_constraint.h"

namespace hadal {

// Which tokens it allows depends on all those before. Now and then it leaves the sequence free.
class HashConstraint final : public TokenConstraint {
 public:
  explicit HashConstraint(int failing_length = -1) : failing_length_(failing_length) {}

  bool FillMask(std::span<uint32_t> mask) override {
    if (std::ssize(states_) == failing_length_) Fail(ErrorCode::kInvalidArgument, "a dead end");
    std::ranges::fill(mask, 0);
    mask[0] = Allowed();
    return !IsFree();
  }
  bool Accept(int32_t token) override {
    if (!IsFree() && (token >= 4 || (Allowed() >> token & 1) == 0)) return false;
    states_.push_back(MixBits(states_.back() + token + 1));
    return true;
  }
  void Rollback(int num_tokens) override { states_.resize(states_.size() - num_tokens); }

 private:
  bool IsFree() const { return states_.back() >> 62 == 0; }
  uint32_t Allowed() const { return 1 + states_.back() % 15; }

  int failing_length_;
  std::vector<uint64_t> states_ = {~0ULL};
};

}  // namespace hadal
