#include "backend/experts/placement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "backend/experts/popularity.h"

namespace hadal::experts {
namespace {

constexpr int kLayers = 4;
constexpr int kLayerExperts = 64;
constexpr int kAllExperts = kLayers * kLayerExperts;
constexpr int kChoices = 3;
constexpr int kGarbage = -1;

// A device and a host whose slots hold experts' numbers. The device follows a table that lags, and
// a copy spoils its target from its start to its end.
class SimulatedMachine {
 public:
  struct Shape {
    int device = 0;
    int lent = 0;
    int host = 0;  // 0: enough to do without the disk.
  };

  SimulatedMachine(const Shape& shape, uint64_t seed)
      : random(seed),
        popularity_(EvenLayers(), kAllExperts),
        table_(kAllExperts),
        chances_(kAllExperts),
        directory_(PlanOf(shape), DeviceSlots(shape), HostSlots(PlanOf(shape).host), versions_,
                   table_, chances_),
        device_(shape.device + shape.lent, kGarbage),
        host_(directory_.plan().host, kGarbage) {
    const TierSlots& plan = directory_.plan();
    const int on_device = plan.device - plan.reserve;
    for (int i = 0; i < std::min(kAllExperts, on_device + plan.host); ++i) {
      const int expert = i % kLayers * kLayerExperts + i / kLayers;
      const bool near = i < on_device;
      (near ? device_[i] : host_[i - on_device]) = expert;
      directory_.PutAtStart(expert, near ? i : kNoSlot, near ? kNoSlot : i - on_device,
                            !near && !plan.disk);
    }
    tables_.emplace_back(versions_.latest, table_);
  }

  // `choose` gives a layer's next expert.
  template <typename Choose>
  void Step(const Choose& choose, bool churn = false) {
    popularity_.Advance(1);
    for (int layer = 0; layer < kLayers; ++layer) {
      std::vector<int> chosen;
      while (std::ssize(chosen) < kChoices) {
        const int expert = layer * kLayerExperts + choose(layer);
        if (std::ranges::count(chosen, expert) == 0) chosen.push_back(expert);
      }
      RunOp(chosen);
      Poll(churn);
    }
  }

  void SetLoansReclaimed(bool reclaimed) {
    while (!copies_.empty()) FinishCopy();
    for (int slot = directory_.plan().device; slot < std::ssize(device_); ++slot) {
      if (directory_.device_slots()[slot].reclaimed == reclaimed) continue;
      reclaimed ? directory_.Reclaim(slot) : directory_.Lend(slot);
      device_[slot] = kGarbage;
    }
    tables_ = {{versions_.latest, table_}};
  }

  int OnDevice(int layer) const {
    return static_cast<int>(
        std::ranges::count_if(std::span(table_).subspan(layer * kLayerExperts, kLayerExperts),
                              [](int32_t place) { return place >= 0; }));
  }

  struct Counts {
    int choices = 0;
    int device_hits = 0;
    int reads = 0;
    int moves = 0;

    double DeviceShare() const { return 1.0 * device_hits / choices; }
  } counts;
  std::mt19937_64 random;

 private:
  static std::vector<Popularity::Layer> EvenLayers() {
    std::vector<Popularity::Layer> layers(kLayers);
    for (int i = 0; i < kLayers; ++i) {
      layers[i] = {i * kLayerExperts, kLayerExperts, 1.0F * kChoices / kLayerExperts};
    }
    return layers;
  }
  static TierSlots PlanOf(const Shape& shape) {
    constexpr int kReserve = 3;
    return {.num_experts = kAllExperts,
            .layer_experts = kLayerExperts,
            .device = shape.device,
            .host = shape.host > 0 ? shape.host : kAllExperts - shape.device + 2 * kReserve,
            .reserve = kReserve,
            .disk = shape.host > 0,
            .loose = kLayerExperts};
  }
  static std::vector<Directory::DeviceSlot> DeviceSlots(const Shape& shape) {
    std::vector<Directory::DeviceSlot> slots(shape.device + shape.lent);
    for (int i = 0; i < std::ssize(slots); ++i) slots[i] = {.place = i, .lent = i >= shape.device};
    return slots;
  }
  static std::vector<Directory::HostSlot> HostSlots(int count) {
    std::vector<Directory::HostSlot> slots(count);
    for (int i = 0; i < count; ++i) slots[i].place = -1 - i;
    return slots;
  }

  void RunOp(const std::vector<int>& chosen) {
    for (const int slot : std::exchange(claimed_, {})) directory_.SetClaimed(slot, false);
    const std::vector<int32_t>& table = tables_.front().second;
    for (const int expert : chosen) {
      if (table[expert] != kUnlisted) continue;
      int slot = directory_.experts()[expert].host;
      if (slot == kNoSlot) {
        host_[slot = directory_.BeginRead(expert)] = expert;
        directory_.FinishRead(slot, true);
        ++counts.reads;
      }
      directory_.SetClaimed(claimed_.emplace_back(slot), true);
    }
    for (const int expert : chosen) {
      const int32_t place = table[expert];
      const int host = place == kUnlisted ? directory_.experts()[expert].host : -1 - place;
      ASSERT_EQ(place >= 0 ? device_[place] : host_[host], expert);
      popularity_.Use(expert, 1);
      ++counts.choices;
      counts.device_hits += place >= 0 ? 1 : 0;
    }
  }

  void FinishCopy() {
    const auto copy = copies_.begin() + static_cast<int>(random() % copies_.size());
    ASSERT_EQ(copy->up ? host_[copy->host] : device_[copy->device], copy->expert);
    (copy->up ? device_[copy->device] : host_[copy->host]) = copy->expert;
    directory_.Finish(*copy);
    copies_.erase(copy);
  }

  void Poll(bool churn) {
    while (!copies_.empty() && random() % 4 != 0) FinishCopy();
    popularity_.Estimate(chances_);
    const auto up = static_cast<int>(std::ranges::count(copies_, true, &Directory::Move::up));
    const size_t running = copies_.size();
    PlaceExperts(directory_, {3 - up, 3 - static_cast<int>(running) + up, churn}, copies_);
    for (const Directory::Move& copy : std::span(copies_).subspan(running)) {
      (copy.up ? device_[copy.device] : host_[copy.host]) = kGarbage;
      counts.moves += copy.up ? 1 : 0;
    }
    tables_.emplace_back(versions_.latest, table_);
    while (tables_.size() > 1 && random() % 3 != 0) tables_.pop_front();
    versions_.safe = tables_.front().first;
    directory_.Audit();
  }

  Popularity popularity_;
  TableVersions versions_;
  std::vector<int32_t> table_;
  std::vector<float> chances_;
  Directory directory_;
  std::vector<int> device_, host_;
  std::deque<std::pair<uint64_t, std::vector<int32_t>>> tables_;  // Ops follow the first.
  std::vector<Directory::Move> copies_;
  std::vector<int> claimed_;
};

// Nine in ten choices fall on eight experts, from `first` on.
auto Favouring(SimulatedMachine& machine, int first) {
  return [&machine, first](int /*layer*/) {
    const uint64_t span = machine.random() % 10 == 0 ? kLayerExperts : 8;
    return static_cast<int>((first + machine.random() % span) % kLayerExperts);
  };
}

auto Evenly(SimulatedMachine& machine) {
  return [&machine](int /*layer*/) { return static_cast<int>(machine.random() % kLayerExperts); };
}

template <typename Choose>
SimulatedMachine::Counts CountSteps(SimulatedMachine& machine, int steps, const Choose& choose) {
  machine.counts = {};
  for (int step = 0; step < steps; ++step) machine.Step(choose);
  return machine.counts;
}

TEST(Placement, AnOpAlwaysFindsItsExpertWhileCopiesRunAndLoansComeAndGo) {
  int moves = 0;
  int reads = 0;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    SimulatedMachine machine(
        {.device = 8 + static_cast<int>(seed) * 9,
         .lent = seed % 2 == 0 ? 0 : 10,
         .host = seed % 3 == 0 ? 0 : kLayerExperts + 2 + static_cast<int>(seed) * 3},
        seed);
    for (int step = 0; step < 80; ++step) {
      ASSERT_NO_FATAL_FAILURE(machine.Step(Favouring(machine, step / 20 * 13), step % 40 < 30));
      if (step % 10 == 9) machine.SetLoansReclaimed(machine.random() % 2 == 0);
    }
    moves += machine.counts.moves;
    reads += machine.counts.reads;
  }
  EXPECT_GT(moves, 1000);
  EXPECT_GT(reads, 500);
}

TEST(Placement, FollowsAChangeOfSubjectWithinTensOfSteps) {
  SimulatedMachine machine({.device = kAllExperts / 4}, 1);
  for (const int first : {40, 20}) {
    CountSteps(machine, 30, Favouring(machine, first));
    EXPECT_GT(CountSteps(machine, 50, Favouring(machine, first)).DeviceShare(), 0.88);
  }
}

TEST(Placement, ComesToRestUnderEvenRouting) {
  SimulatedMachine machine({.device = kAllExperts / 2}, 2);
  CountSteps(machine, 200, Evenly(machine));
  EXPECT_LT(CountSteps(machine, 200, Evenly(machine)).moves, 5);
}

TEST(Placement, GivesTheSlotsThatOneLayerDoesNotNeedToAnother) {
  SimulatedMachine machine({.device = kAllExperts / 2}, 3);
  CountSteps(machine, 300, [&](int layer) {
    return static_cast<int>(machine.random() % (layer == 0 ? kLayerExperts : 8));
  });
  EXPECT_GT(machine.OnDevice(0), kLayerExperts * 9 / 10);
}

TEST(Placement, FillsLoansAndKeepsThePopularOffTheDisk) {
  SimulatedMachine machine({.device = 6, .lent = 40, .host = kLayerExperts + 20}, 4);
  CountSteps(machine, 40, Favouring(machine, 50));
  const SimulatedMachine::Counts counts = CountSteps(machine, 50, Favouring(machine, 50));
  EXPECT_GT(counts.DeviceShare(), 0.85);
  EXPECT_LT(counts.reads, counts.choices / 10);
}

}  // namespace
}  // namespace hadal::experts
