#include "backend/experts/tiers.h"

#include <gtest/gtest.h>

#include <vector>

namespace hadal::experts {
namespace {

// Eight layers of 32 experts, in slots of one page, of which a loan has room for twelve.
class TiersWithLoan : public testing::Test {
 protected:
  static constexpr int64_t kSlot = 4096;
  static constexpr int kOwnSlots = 64;
  static constexpr int kLentSlots = 12;

  // How many experts have been given values when the start is over.
  int CountLoaded(int host_slots) {
    const Matrix matrix = {{.format = WeightFormat::kBf16, .groups = 32, .rows = 16, .cols = 32}};
    ExpertStoreSpec spec;
    spec.layers.assign(8, {.router = {.gate = {{.rows = 32}}, .top_k = 2},
                           .experts = {matrix, matrix, matrix},
                           .expert_bytes = kSlot,
                           .random_deviations = {{1, 1, 1}}});
    spec.tiers = PlanTiers(spec.layers,
                           {.device_bytes = kOwnSlots * kSlot, .host_bytes = host_slots * kSlot});
    reserve_ = spec.tiers.sizes[0].reserve;
    std::vector<std::byte> host(spec.tiers.HostBytes());
    const std::span device(device_);
    spec.loans = {device.subspan(kOwnSlots * kSlot)};
    int matrices = 0;
    const Tiers tiers(spec, {.device = device.first(kOwnSlots * kSlot),
                             .host = host,
                             .matrix_bytes = [](const MatrixShape&) { return size_t{1024}; },
                             .lists_host = true,
                             .fill = [&](const Matrix&, uint64_t, float) { ++matrices; },
                             .upload = [](std::byte*, const std::byte*, size_t) {}});
    tiers.Audit();
    return matrices / 3;
  }

  alignas(kBufferAlignment) std::array<std::byte, (kOwnSlots + kLentSlots) * kSlot> device_ = {};
  int reserve_ = 0;
};

TEST_F(TiersWithLoan, HoldNoExpertTwiceWhileAnyIsOnTheDisk) {
  const int loaded = CountLoaded(100);
  EXPECT_EQ(loaded, kOwnSlots - reserve_ + kLentSlots + 100);
  EXPECT_EQ(CountLoaded(190), 256);
  EXPECT_EQ(CountLoaded(256), 256);
}

}  // namespace
}  // namespace hadal::experts
