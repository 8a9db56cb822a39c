// The engine without its thread. It holds a scheduler and a prefix tree for each attention group,
// and takes every rank through each step: its own by calls, and the others by orders. One thread
// drives it.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "engine/engine.h"
#include "engine/ranks/devices.h"
#include "engine/run/rank.h"
#include "engine/schedule/groups.h"

namespace hadal {

class Followers;
class PageTraffic;

class Driver {
 public:
  // Returns when all ranks have loaded. Throws Error, with the cause from whichever rank failed.
  explicit Driver(const EngineOptions& options,
                  std::shared_ptr<const RankDevices> devices = std::make_shared<RankDevices>());
  ~Driver();

  // Any thread may call these three.
  const EngineInfo& info() const { return info_; }
  // True once a rank is gone, although Advance may still be waiting for it.
  bool lost_rank() const;
  // For a request that has been through ValidateRequest. It may wait for the disk.
  PageRoutes RoutesFor(const Request& request) const;

  // These are as in Scheduler, over all groups.
  void Add(RequestId id, Request request, PageRoutes routes, Clock::time_point arrival);
  void Add(RequestId id, Request request);
  void Cancel(RequestId id);
  bool idle() const;
  std::vector<AddressedEvent> TakeEvents();
  int steps_in_flight() const { return static_cast<int>(flights_.size()); }
  EngineStats Stats() const;
  void Audit() const;

  void FlushCache();
  // Launches a step if there is work, and completes one. On an asynchronous back end that is the
  // previous one, so the device always has the next step queued, unless the step is long.
  void Advance();
  // Once no request is left: gives the disk a few seconds to take what it lacks.
  void FinishWrites();

  // The first rank, which is in this thread.
  Rank& rank() { return *rank_; }
  const Rank& rank() const { return *rank_; }
  // As in Model, on every rank.
  void CountExperts(bool enabled);

 private:
  struct Flight {
    std::vector<bool> parts;  // For each group, whether its scheduler has one in the step.
    int prefill_tokens = 0;
    Clock::time_point launched;
  };

  // With several ranks, a failure anywhere ends them all, and its cause is thrown here.
  template <typename Action>
  void Guarded(const Action& action);
  bool MustCompleteFirst() const;
  bool Settle();
  bool Launch();
  void Resume(const std::vector<Step>& steps);
  void Complete();

  std::shared_ptr<const RankDevices> devices_;
  std::unique_ptr<Followers> followers_;  // Null on a single rank.
  std::optional<Rank> rank_;
  EngineInfo info_;
  // These three are null unless pages leave or enter the process.
  std::unique_ptr<Staging> staging_;
  std::unique_ptr<Dock> dock_;
  std::unique_ptr<PageTraffic> traffic_;
  std::deque<AttentionGroup> groups_;
  std::deque<Flight> flights_;
  bool prompts_wait_ = false;  // Launching a step with a prompt takes as long as running it.
  Clock::time_point completed_;
  EngineStats totals_;  // Only steps and seconds.
};

}  // namespace hadal
