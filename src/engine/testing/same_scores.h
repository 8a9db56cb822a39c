// Compares the log-probabilities of two runs on the reference.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "engine/request.h"

namespace hadal {

inline void ExpectSameScores(const std::vector<TokenScore>& found,
                             const std::vector<TokenScore>& wanted) {
  ASSERT_EQ(found.size(), wanted.size());
  for (size_t i = 0; i < found.size(); ++i) {
    // Float32 sums in another order.
    ASSERT_NEAR(found[i].logprob, wanted[i].logprob, 1e-4) << "score " << i;
    ASSERT_EQ(found[i].top.size(), wanted[i].top.size());
    for (size_t j = 0; j < found[i].top.size(); ++j) {
      ASSERT_NEAR(found[i].top[j].logprob, wanted[i].top[j].logprob, 1e-4);
    }
  }
}

}  // namespace hadal
