#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "backend/expert_store.h"

namespace hadal {
namespace {

constexpr int64_t kTierMib = int64_t{1} << 20;

// Like R1's, and a drafter in wider numbers.
std::vector<StoredLayer> LayersOfTwoSizes() {
  std::vector<StoredLayer> layers(
      59, {.experts = {.gate = {{.groups = 256}}}, .expert_bytes = 42 * kTierMib});
  layers.back().expert_bytes *= 2;
  return layers;
}

TEST(TierPlan, UsesTheDiskOnlyForWhatNeitherMemoryHolds) {
  const std::vector<StoredLayer> layers = LayersOfTwoSizes();
  const int64_t all = PlanTiers(layers, {}).ExpertBytes();
  for (const int64_t device : {int64_t{0}, all / 50, all / 2}) {
    for (const int64_t host : {all / 10, all / 3, all + kTierMib}) {
      const TierPlan plan = PlanTiers(layers, {.device_bytes = device, .host_bytes = host});
      EXPECT_LE(plan.DeviceBytes(), device);
      EXPECT_LE(plan.HostBytes(), host);
      EXPECT_EQ(plan.UsesDisk(), device + host < all);
      EXPECT_NEAR(plan.DiskBytes(), std::max<int64_t>(all - device - host, 0), all / 200.0);
    }
  }
}

// Like a GGUF whose types were searched for layer by layer.
TEST(TierPlan, ManySizesNeedRoomForOneLayerAndGetEqualShares) {
  std::vector<StoredLayer> layers(43, {.experts = {.gate = {{.groups = 256}}}});
  for (int i = 0; i < 43; ++i) layers[i].expert_bytes = (6 + std::max(i - 32, 0)) * kTierMib;
  const int64_t largest_layer = 256 * layers.back().expert_bytes;
  const TierPlan least = PlanTiers(layers, {});
  EXPECT_LT(least.HostBytes(), largest_layer * 11 / 10);
  for (const int64_t host : {2 * largest_layer, least.ExpertBytes() / 2}) {
    const TierPlan plan = PlanTiers(layers, {.host_bytes = host});
    EXPECT_LE(plan.HostBytes(), host);
    EXPECT_EQ(plan.HostPieces(host).front(), largest_layer);
    const double share = static_cast<double>(host - largest_layer) / plan.ExpertBytes();
    for (const TierSlots& slots : plan.sizes) {
      EXPECT_NEAR(1.0 * slots.host / slots.num_experts, share, 0.02);
    }
  }
  EXPECT_EQ(PlanTiers(layers, {.host_bytes = least.ExpertBytes() / 20 * 19}).overflow_bytes, 0);
  EXPECT_EQ(PlanTiers(std::span(layers).first(32), {}).overflow_bytes, 0);
}

TEST(TierPlan, PinsInPiecesOfWholeSlots) {
  constexpr int64_t kMost = 32 * 1024 * kTierMib;
  const TierPlan plan = PlanTiers(LayersOfTwoSizes(), {.may_use_disk = false});
  const std::vector<int64_t> pieces = plan.HostPieces(kMost);
  EXPECT_EQ(std::reduce(pieces.begin(), pieces.end()), plan.HostBytes());
  EXPECT_EQ(pieces.size(), 20);
  for (const int64_t piece : pieces) {
    EXPECT_LE(piece, kMost);
    EXPECT_EQ(piece % (42 * kTierMib), 0);
  }
}

}  // namespace
}  // namespace hadal
