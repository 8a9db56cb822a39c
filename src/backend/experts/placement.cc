#include "backend/experts/placement.h"

#include <algorithm>
#include <functional>
#include <optional>

namespace hadal::experts {
namespace {

// A move costs about what a miss does, and a lead lasts some tens of steps. Chances are noisier the
// larger they are, so the lead must be too.
constexpr float kLeastLead = 0.012F;
constexpr float kLeastRatio = 1.5F;

constexpr int kListingsAtOnce = 32;

using Expert = Directory::Expert;

// Up to `count` of the experts that `wanted` takes, by their chances in this order.
template <typename Wanted, typename Order>
std::vector<int> FirstExperts(const Directory& directory, int count, const Wanted& wanted,
                              Order order) {
  const auto ahead = [&](int a, int b) { return order(directory.chance(a), directory.chance(b)); };
  std::vector<int> first;
  for (int expert = 0; expert < std::ssize(directory.experts()) && count > 0; ++expert) {
    if (std::ssize(first) == count && !ahead(expert, first.back())) continue;
    if (const Expert& entry = directory.experts()[expert]; entry.moving || !wanted(entry)) continue;
    if (std::ssize(first) == count) first.pop_back();
    first.insert(std::ranges::upper_bound(first, expert, ahead), expert);
  }
  return first;
}

bool IsOnlyOnHost(const Directory& directory, const Expert& entry) {
  return entry.device == kNoSlot && entry.host != kNoSlot &&
         !directory.host_slots()[entry.host].reading;
}

// A few slots are kept free, so that an arrival never waits for a departure.
void ExchangeWithDevice(Directory& directory, const MoveLimits& limits,
                        std::vector<Directory::Move>& moves) {
  std::vector<int> free;  // Those that stay come last, and are taken first.
  int vacant = 0;
  for (int index = static_cast<int>(directory.device_slots().size()) - 1; index >= 0; --index) {
    const Directory::DeviceSlot& slot = directory.device_slots()[index];
    if (directory.IsFree(slot)) free.push_back(index);
    if (slot.reclaimed) continue;
    const Expert* entry = slot.expert == kNoSlot ? nullptr : &directory.experts()[slot.expert];
    vacant += entry == nullptr || (entry->moving && entry->device == index);
  }
  const int reserve = directory.plan().reserve;
  const std::vector<int> cold = FirstExperts(
      directory, std::max(limits.up, limits.down) + 1,
      [](const Expert& entry) { return entry.device != kNoSlot; }, std::less());
  const std::vector<int> hot = FirstExperts(
      directory, std::min<int>(limits.up, std::ssize(free)),
      [&](const Expert& entry) { return IsOnlyOnHost(directory, entry); }, std::greater());

  // A free slot lowers no bar: under even routing, filling it would take too long to pay.
  const float bar = kLeastLead + (cold.empty() ? 0 : kLeastRatio * directory.chance(cold.front()));
  std::optional<int> spare_loose;  // Counting them takes a pass over the slots.
  for (const int expert : hot) {
    if (directory.chance(expert) < bar && !limits.churn) break;
    if (!directory.experts()[expert].listed) {
      if (!spare_loose) spare_loose = directory.SpareLoose();
      if ((*spare_loose)-- <= 0) continue;
    }
    moves.push_back(directory.Promote(expert, free.back()));
    free.pop_back();
    --vacant;
  }
  int down = limits.down;
  for (auto expert = cold.begin(); expert != cold.end() && vacant < reserve && down > 0; ++expert) {
    if (const auto move = directory.Demote(*expert)) {
      moves.push_back(*move);
      --down;
    }
    ++vacant;
  }
}

// The table lists the host's more popular experts, which the link can then read too. The others are
// loose, and the disk's arrivals replace the least popular of them.
void ChooseListed(Directory& directory) {
  const TierSlots& plan = directory.plan();
  const auto unlisted = std::ranges::count_if(directory.host_slots(), [&](const auto& slot) {
    return slot.expert == kNoSlot || !directory.experts()[slot.expert].listed;
  });
  int surplus = static_cast<int>(unlisted) - plan.loose - 2 * plan.reserve;
  const std::vector<int> hot = FirstExperts(
      directory, kListingsAtOnce,
      [&](const Expert& entry) { return !entry.listed && IsOnlyOnHost(directory, entry); },
      std::greater());
  const std::vector<int> cold = FirstExperts(
      directory, kListingsAtOnce, [](const Expert& entry) { return entry.listed; }, std::less());
  auto next_cold = cold.begin();
  for (; surplus < 0 && next_cold != cold.end(); ++surplus)
    directory.SetListed(*next_cold++, false);
  int spare = directory.SpareLoose();
  for (const int expert : hot) {
    if (spare-- <= 0) break;
    if (surplus > 0) {
      --surplus;
    } else if (next_cold != cold.end() &&
               directory.chance(expert) > kLeastRatio * directory.chance(*next_cold)) {
      directory.SetListed(*next_cold++, false);
    } else {
      break;
    }
    directory.SetListed(expert, true);
  }
}

}  // namespace

void PlaceExperts(Directory& directory, const MoveLimits& limits,
                  std::vector<Directory::Move>& moves) {
  ExchangeWithDevice(directory, limits, moves);
  if (directory.plan().disk) ChooseListed(directory);
}

}  // namespace hadal::experts
