// The engine without its thread: a loaded model, its cache, the scheduler and the step runner. The
// caller drives it, from one thread, and the back end must outlive it.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "cache/cache_store.h"
#include "cache/page_cache.h"
#include "engine/engine.h"
#include "engine/run/memory_plan.h"
#include "engine/run/step_runner.h"
#include "engine/schedule/scheduler.h"
#include "model/model.h"

namespace hadal {

class Generator {
 public:
  // Plans memory and loads the weights. `options.backend` is not read. Throws Error.
  Generator(Backend& backend, const EngineOptions& options);
  ~Generator();

  const EngineInfo& info() const { return info_; }
  const MemoryPlan& memory_plan() const { return plan_; }
  const Model& model() const { return model_; }
  Scheduler& scheduler() { return scheduler_; }

  // Launches a step if there is work, and completes one. On an asynchronous back end that is the
  // previous one, so the device always has the next step queued.
  void Advance();
  void FlushCache() { cache_.Flush(); }

  // As in Model. Counts cover the steps that were launched since the previous call.
  void CountExperts(bool enabled);
  std::vector<std::vector<int32_t>> TakeExpertCounts() { return model_.TakeExpertCounts(); }

 private:
  Backend& backend_;
  Model model_;
  MemoryPlan plan_;
  EngineInfo info_;
  CacheStore store_;
  PageCache cache_;
  Scheduler scheduler_;
  StepRunner runner_;
};

}  // namespace hadal
