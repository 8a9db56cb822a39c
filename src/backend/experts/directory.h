// Which slot holds each expert of one size. It only keeps the books, and has no lock.
//
// The device finds experts through a copy of the table of places, which lags behind. So each change
// has a version, and a slot is used again only once no op can still follow an older table. Some
// host slots are left out of the table. These loose ones can be taken at once, which is what lets
// an op read from the disk without waiting for anyone.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/expert_store.h"
#include "backend/experts/mailbox.h"

namespace hadal::experts {

inline constexpr int kNoSlot = -1;

// Shared by the directories that make up a table.
struct TableVersions {
  uint64_t latest = 0;
  uint64_t safe = 0;  // No op follows a table that is older than this.
};

class Directory {
 public:
  struct Expert {
    int device = kNoSlot;
    int host = kNoSlot;
    bool listed = false;  // The table has its host slot.
    bool moving = false;
    uint64_t changed = 0;
  };
  struct DeviceSlot {
    int32_t place = 0;
    bool lent = false;       // It is part of a loan.
    bool reclaimed = false;  // The loan's owner has it now.
    int expert = kNoSlot;
    uint64_t freed = 0;
  };
  struct HostSlot {
    int32_t place = 0;
    int expert = kNoSlot;
    int pins = 0;          // Copies and reads that use it.
    bool claimed = false;  // By the latest op.
    bool reading = false;
  };
  // A copy between the two memories.
  struct Move {
    int expert = 0;
    int device = 0;
    int host = 0;
    bool up = false;
  };

  // Borrows the last three, which have an entry for each expert.
  Directory(const TierSlots& plan, std::vector<DeviceSlot> device, std::vector<HostSlot> host,
            TableVersions& versions, std::span<int32_t> table, std::span<const float> chances);

  const TierSlots& plan() const { return plan_; }
  std::span<const Expert> experts() const { return experts_; }
  std::span<const DeviceSlot> device_slots() const { return device_; }
  std::span<const HostSlot> host_slots() const { return host_; }
  float chance(int expert) const { return chances_[expert]; }

  // Before any op: the expert is in one of these slots.
  void PutAtStart(int expert, int device, int host, bool listed);

  bool IsFree(const DeviceSlot& slot) const;
  bool IsLoose(const HostSlot& slot) const;
  // The loose slots beyond those that an op may need. With none, only ops may pin or list one.
  int SpareLoose() const;

  // The caller starts the copy that these return, and calls Finish after it.
  Move Promote(int expert, int device);
  // Nothing if it has left already, or cannot yet.
  std::optional<Move> Demote(int expert);
  void Finish(const Move& move);

  void SetListed(int expert, bool listed);
  void Reclaim(int device);  // No move may be running.
  void Lend(int device);

  // Whether a loose slot is neither claimed nor pinned.
  bool CanRead() const;
  // Then this gives it to an expert that has no host slot, and the caller must fill it.
  int BeginRead(int expert);
  void SetClaimed(int host, bool claimed) { host_[host].claimed = claimed; }
  void FinishRead(int host, bool succeeded);

  // Checks the invariants.
  void Audit() const;

 private:
  bool CanTake(const HostSlot& slot) const;
  int TakeLoose();
  void LeaveDevice(int expert);
  void Publish(int expert);

  TierSlots plan_;
  std::vector<Expert> experts_;
  std::vector<DeviceSlot> device_;
  std::vector<HostSlot> host_;
  TableVersions& versions_;
  std::span<int32_t> table_;
  std::span<const float> chances_;
};

}  // namespace hadal::experts
