#include "backend/experts/swap_policy.h"

#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "backend/suite/random.h"

namespace hadal::experts {
namespace {

constexpr LayerGroups kLayer = {
    .n_routed_experts = 256, .top_k = 6, .num_fused = 1, .num_host_experts = 140};
constexpr int kLayers = 2;
constexpr int kMaxSwaps = 4;
constexpr int kFused = -1;

// Routes tokens, and moves the experts as it is told.
class Simulation {
 public:
  Simulation() {
    for (std::vector<int>& held : held_) {
      held.resize(kLayer.n_routed_experts);
      std::iota(held.begin(), held.end(), 0);
      held.insert(held.begin() + kLayer.first_host_group() - 1, kFused);
    }
  }

  // Three choices in four go to the `num_hot` experts from `first_hot` on, if there are any.
  int Run(int rounds, int first_hot, int num_hot) {
    int num_swaps = 0;
    for (int round = 0; round < rounds; ++round) {
      std::vector<int32_t> counts(kLayers * policy_.stride());
      for (int i = 0; i < 32 * kLayers * kLayer.top_k; ++i) {
        const bool hot = num_hot > 0 && random_.Below(4) > 0;
        const int expert = hot ? first_hot + random_.Below(num_hot) : random_.Below(256);
        ++counts[i % kLayers * policy_.stride() + expert];
      }
      const std::vector<Swap> swaps = policy_.Update(counts, kMaxSwaps);
      EXPECT_LE(swaps.size(), kMaxSwaps);
      for (const auto [layer, device_group, host_group] : swaps) {
        std::swap(held_[layer].at(device_group),
                  held_[layer].at(kLayer.first_host_group() + host_group));
        ++num_swaps;
      }
    }
    return num_swaps;
  }

  // Also checks that the table finds each of these experts.
  int CountOnHost(int first, int count) const {
    int on_host = 0;
    for (int layer = 0; layer < kLayers; ++layer) {
      EXPECT_EQ(held_[layer][kLayer.first_host_group() - 1], kFused);
      for (int expert = first; expert < first + count; ++expert) {
        const int group = policy_.groups()[layer * policy_.stride() + expert];
        EXPECT_EQ(held_[layer].at(group), expert);
        on_host += group >= kLayer.first_host_group();
      }
    }
    return on_host;
  }

 private:
  suite::Random random_{1};
  SwapPolicy policy_{std::vector(kLayers, kLayer)};
  std::array<std::vector<int>, kLayers> held_;  // The expert in each group.
};

TEST(SwapPolicy, LeavesEvenlyChosenExpertsWhereTheyAre) {
  Simulation simulation;
  EXPECT_EQ(simulation.Run(300, 0, 0), 0);
}

TEST(SwapPolicy, FollowsTheExpertsThatAreChosenMost) {
  constexpr int kHot = 100;
  Simulation simulation;
  EXPECT_EQ(simulation.Run(100, 150, kHot), kLayers * kHot);
  EXPECT_EQ(simulation.CountOnHost(150, kHot), 0);
  simulation.Run(300, 20, kHot);
  EXPECT_EQ(simulation.CountOnHost(20, kHot), 0);
  EXPECT_EQ(simulation.CountOnHost(0, 256), kLayers * kLayer.num_host_experts);
}

}  // namespace
}  // namespace hadal::experts
