// Lends the buffers through which pages leave and enter the process. The engine's thread only
// enqueues copies between them and the device, and other threads do the rest.
//
// Copies run in order with steps, so a buffer is awaited only once the steps before its copies are
// complete. That wait is as short as the copies, and the next step is queued behind them.
#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "cache/cache_mover.h"
#include "cache/portable_layout.h"
#include "engine/run/memory_plan.h"

namespace hadal {

// The buffers of all ranks, in the portable layout. Any thread may call this for a buffer that is
// its own. It throws Error if a rank is lost.
class Staging {
 public:
  virtual ~Staging() = default;

  virtual const PortableLayout& layout() const = 0;
  virtual void Read(int group, int buffer, Parcel parcel, std::byte* portable) = 0;
  virtual void Write(int group, int buffer, Parcel parcel, const std::byte* portable) = 0;
};

class Dock;

// An exported parcel, for any thread. It has its buffer for as long as it lives.
class Shipment {
 public:
  Shipment(Dock& dock, int group, int buffer, Parcel parcel)
      : dock_(dock), group_(group), buffer_(buffer), parcel_(parcel) {}
  Shipment(const Shipment&) = delete;
  Shipment& operator=(const Shipment&) = delete;
  ~Shipment();

  Parcel parcel() const { return parcel_; }
  // Puts its bytes in `room`, which only ever grows.
  std::span<const std::byte> Read(std::vector<std::byte>& room) const;

 private:
  Dock& dock_;
  int group_;
  int buffer_;
  Parcel parcel_;
};

class Dock {
 public:
  // Borrows `staging`.
  Dock(const BufferPlan& plan, Staging& staging);

  // Any thread may call these.
  const BufferPlan& plan() const { return plan_; }
  Staging& staging() const { return staging_; }
  std::optional<int> TryTake(Lane lane);
  // Waits for one. Nothing if it is stopped first.
  std::optional<int> Take(Lane lane, const std::stop_token& stop);
  void Return(int buffer);
  int num_lent() const;

  // The rest is for the engine's thread.
  //
  // Runs `action` in Settle, once the copies that `mover` has been given for the buffer are done.
  // Actions keep their order, also those without a mover.
  void AfterCopies(CacheMover* mover, int buffer, std::function<void()> action);
  // Runs `action` in Settle, once the buffer has come back.
  void AfterReturn(int buffer, std::function<void()> action);
  void StepLaunched() { ++num_launched_; }
  void StepCompleted() { ++num_completed_; }
  // Awaits the copies that follow no step in flight. `confirm` returns when every rank has, and is
  // called only if there are any. Returns whether there were.
  bool Settle(const std::function<void()>& confirm);
  // No buffer is lent, and nothing is left to run.
  bool idle() const;

 private:
  struct Copies {
    int64_t steps_before = 0;
    CacheMover* mover = nullptr;
    int buffer = 0;
    std::function<void()> action;
  };

  BufferPlan plan_;
  Staging& staging_;
  std::vector<Lane> lanes_;  // Of each buffer.
  std::deque<Copies> in_flight_;
  int64_t num_launched_ = 0;
  int64_t num_completed_ = 0;

  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable_any returned_;
  std::array<std::vector<int>, kNumLanes> free_;
  int num_lent_ = 0;
  std::vector<std::function<void()>> after_return_;  // For each buffer.
  std::vector<std::function<void()>> due_;
};

}  // namespace hadal
