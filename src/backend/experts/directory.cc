#include "backend/experts/directory.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace hadal::experts {

Directory::Directory(const TierSlots& plan, std::vector<DeviceSlot> device,
                     std::vector<HostSlot> host, TableVersions& versions, std::span<int32_t> table,
                     std::span<const float> chances)
    : plan_(plan),
      experts_(plan.num_experts),
      device_(std::move(device)),
      host_(std::move(host)),
      versions_(versions),
      table_(table),
      chances_(chances) {
  std::ranges::fill(table_, kUnlisted);
}

void Directory::PutAtStart(int expert, int device, int host, bool listed) {
  experts_[expert] = {.device = device, .host = host, .listed = listed};
  if (device != kNoSlot) device_[device].expert = expert;
  if (host != kNoSlot) host_[host].expert = expert;
  Publish(expert);
  versions_.safe = versions_.latest;
}

void Directory::Publish(int expert) {
  Expert& entry = experts_[expert];
  const int32_t place = entry.device != kNoSlot ? device_[entry.device].place
                        : entry.listed          ? host_[entry.host].place
                                                : kUnlisted;
  // Only what an older table says about its host slot can keep that slot from being taken.
  ++versions_.latest;
  if (IsOnHost(std::exchange(table_[expert], place))) entry.changed = versions_.latest;
}

bool Directory::IsFree(const DeviceSlot& slot) const {
  return slot.expert == kNoSlot && !slot.reclaimed && slot.freed <= versions_.safe;
}

// Without the disk an expert needs a copy that stays, and one in a loan may have to go at once.
bool Directory::IsLoose(const HostSlot& slot) const {
  if (slot.expert == kNoSlot) return true;
  const Expert& entry = experts_[slot.expert];
  if (entry.listed || entry.changed > versions_.safe) return false;
  return plan_.disk || (entry.device != kNoSlot && !device_[entry.device].lent);
}

// The next op ends the claims, so with the disk they are among the slots that are kept for it.
int Directory::SpareLoose() const {
  const auto count = std::ranges::count_if(host_, [this](const HostSlot& slot) {
    return slot.pins == 0 && (plan_.disk || !slot.claimed) && IsLoose(slot);
  });
  return static_cast<int>(count) - (plan_.disk ? plan_.loose : 0);
}

bool Directory::CanTake(const HostSlot& slot) const {
  return slot.pins == 0 && !slot.claimed && IsLoose(slot);
}

bool Directory::CanRead() const {
  return std::ranges::any_of(host_, [this](const HostSlot& slot) { return CanTake(slot); });
}

// An empty slot, or else a copy of what is least likely to leave the device, or else the expert
// that is least likely to be needed.
int Directory::TakeLoose() {
  int best = kNoSlot;
  float least_loss = std::numeric_limits<float>::infinity();
  for (int index = 0; index < std::ssize(host_); ++index) {
    const HostSlot& slot = host_[index];
    if (!CanTake(slot)) continue;
    if (slot.expert == kNoSlot) return index;
    const bool is_copy = experts_[slot.expert].device != kNoSlot;
    const float loss = is_copy ? -chances_[slot.expert] : chances_[slot.expert];
    if (loss < least_loss) std::tie(best, least_loss) = std::pair(index, loss);
  }
  HADAL_CHECK(best != kNoSlot, "no host slot is loose");
  experts_[std::exchange(host_[best].expert, kNoSlot)].host = kNoSlot;
  return best;
}

Directory::Move Directory::Promote(int expert, int device) {
  Expert& entry = experts_[expert];
  HADAL_CHECK(IsFree(device_[device]) && entry.host != kNoSlot && !host_[entry.host].reading);
  entry.moving = true;
  device_[device].expert = expert;
  ++host_[entry.host].pins;
  return {expert, device, entry.host, true};
}

std::optional<Directory::Move> Directory::Demote(int expert) {
  Expert& entry = experts_[expert];
  if (entry.host == kNoSlot && SpareLoose() > 0 && CanRead()) {
    entry.moving = true;
    const int host = TakeLoose();
    ++host_[host].pins;
    return Move{expert, entry.device, host, false};
  }
  if (entry.host != kNoSlot || plan_.disk) LeaveDevice(expert);
  return std::nullopt;
}

void Directory::Finish(const Move& move) {
  Expert& entry = experts_[move.expert];
  entry.moving = false;
  --host_[move.host].pins;
  if (move.up) {
    entry.device = move.device;
    entry.listed = false;
    return Publish(move.expert);
  }
  // An op that follows an old table may have read it from the disk meanwhile.
  if (entry.host == kNoSlot) {
    entry.host = move.host;
    host_[move.host].expert = move.expert;
  }
  LeaveDevice(move.expert);
}

void Directory::LeaveDevice(int expert) {
  Expert& entry = experts_[expert];
  DeviceSlot& slot = device_[std::exchange(entry.device, kNoSlot)];
  entry.listed = !plan_.disk;
  Publish(expert);
  slot.expert = kNoSlot;
  slot.freed = versions_.latest;
}

void Directory::SetListed(int expert, bool listed) {
  experts_[expert].listed = listed;
  Publish(expert);
}

void Directory::Reclaim(int device) {
  if (device_[device].expert != kNoSlot) LeaveDevice(device_[device].expert);
  device_[device].reclaimed = true;
}

void Directory::Lend(int device) { device_[device].reclaimed = false; }

int Directory::BeginRead(int expert) {
  const int host = experts_[expert].host = TakeLoose();
  host_[host].expert = expert;
  host_[host].reading = true;
  ++host_[host].pins;
  return host;
}

void Directory::FinishRead(int host, bool succeeded) {
  HostSlot& slot = host_[host];
  slot.reading = false;
  --slot.pins;
  if (!succeeded) experts_[std::exchange(slot.expert, kNoSlot)].host = kNoSlot;
}

void Directory::Audit() const {
  for (int expert = 0; expert < std::ssize(experts_); ++expert) {
    const Expert& entry = experts_[expert];
    HADAL_CHECK(entry.device == kNoSlot || device_[entry.device].expert == expert);
    HADAL_CHECK(entry.host == kNoSlot ? !entry.listed : host_[entry.host].expert == expert);
    const bool stays = entry.device != kNoSlot && !device_[entry.device].lent;
    HADAL_CHECK(plan_.disk || stays || entry.host != kNoSlot, "expert {} could be lost", expert);
    HADAL_CHECK(plan_.disk || table_[expert] != kUnlisted);
  }
  const auto loose =
      std::ranges::count_if(host_, [this](const HostSlot& slot) { return IsLoose(slot); });
  HADAL_CHECK(!plan_.disk || loose >= plan_.loose, "only {} host slots are loose", loose);
}

}  // namespace hadal::experts
