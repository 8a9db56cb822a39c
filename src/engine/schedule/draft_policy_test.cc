#include "engine/schedule/draft_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace hadal {
namespace {

// Roughly V3's on a GPU.
constexpr StepCost kGpuCost{.dense_bytes = 17,
                            .expert_bytes = 650,
                            .expert_share = 8.0 / 256,
                            .balance_rows = 128,
                            .first_draft = 0.05,
                            .further_draft = 0.07};

// The mean depth over many steps, once the policy has settled. No more than `most_verified` drafts
// take their experts.
double SettledDepth(DraftPolicy& policy, int num_sequences, double acceptance,
                    int most_verified = 5) {
  std::mt19937_64 random;
  std::geometric_distribution<int> right_drafts(1 - acceptance);
  double sum = 0;
  for (int step = -1500; step < 500; ++step) {
    const int depth = policy.ChooseDepth(num_sequences, 5);
    const int verified = std::min(depth, most_verified);
    for (int i = 0; i < num_sequences; ++i) {
      policy.Observe(depth, verified, std::min(verified, right_drafts(random)));
    }
    if (step >= 0) sum += depth;
  }
  return sum / 500;
}

TEST(DraftPolicy, DepthFollowsAcceptanceDownToNoneAndBack) {
  DraftPolicy policy(kGpuCost, std::nullopt);
  EXPECT_GT(SettledDepth(policy, 1, 0.95), 2);
  EXPECT_LT(SettledDepth(policy, 1, 0.05), 0.2);
  EXPECT_GT(SettledDepth(policy, 1, 0.95), 2);
}

TEST(DraftPolicy, StopsDraftingWhenArithmeticIsTheLimit) {
  DraftPolicy policy({.balance_rows = 8, .first_draft = 0.1, .further_draft = 0.1}, std::nullopt);
  EXPECT_GT(SettledDepth(policy, 1, 0.8), 1);
  EXPECT_LT(SettledDepth(policy, 64, 0.8), 0.1);
}

TEST(DraftPolicy, StopsDraftingWhenMissesAreTheLimit) {
  DraftPolicy policy(kGpuCost, std::nullopt);
  EXPECT_GT(SettledDepth(policy, 1, 0.8), 0.9);
  policy.SetMissBytes(300);
  EXPECT_LT(SettledDepth(policy, 1, 0.8), 0.1);
}

TEST(DraftPolicy, AsksMoreOfARatedDraftTheMoreItsRowCosts) {
  StepCost cost = kGpuCost;
  EXPECT_EQ(DraftPolicy(cost, std::nullopt).LeastChance(1, 5), 0);
  cost.rated = true;
  EXPECT_EQ(DraftPolicy(cost, 5).LeastChance(1, 5), 0);
  DraftPolicy policy(cost, std::nullopt);
  const float without_misses = policy.LeastChance(1, 5);
  EXPECT_GT(without_misses, 0);
  policy.SetMissBytes(300);
  EXPECT_GT(policy.LeastChance(1, 5), without_misses);
  EXPECT_LT(policy.LeastChance(1, 5), 1);
}

}  // namespace
}  // namespace hadal
