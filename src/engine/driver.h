// What the engine's thread drives: one device, or the leader of several ranks. The methods are
// those of Scheduler and Generator.
#pragma once

#include <vector>

#include "engine/engine.h"
#include "engine/schedule/scheduler.h"

namespace hadal {

class Driver {
 public:
  virtual ~Driver() = default;

  // Any thread may call these two.
  virtual const EngineInfo& info() const = 0;
  // True once a rank is gone, although Advance may still be waiting for it.
  virtual bool lost_rank() const { return false; }

  virtual void Add(RequestId id, Request request, Clock::time_point arrival) = 0;
  virtual void Cancel(RequestId id) = 0;
  virtual void FlushCache() = 0;
  virtual void Advance() = 0;
  virtual bool idle() const = 0;
  virtual std::vector<AddressedEvent> TakeEvents() = 0;
  virtual EngineStats Stats() const = 0;
};

}  // namespace hadal
