// What a single rank and each of several do alike when they start and end.
#pragma once

#include "engine/engine.h"
#include "engine/run/memory_plan.h"
#include "engine/schedule/draft_policy.h"

namespace hadal {

EngineInfo InfoOf(const Backend& backend, const ModelConfig& config, const MemoryPlan& plan);

StepCost StepCostOf(const Model& model, const BackendInfo& backend);

int MaxGraphSequences(const EngineOptions& options, const BackendInfo& backend,
                      const StepLimits& limits);

// Writes a line every few seconds.
LoadProgress LogLoadProgress();

// Before memory that queued work refers to is freed. A failure is only logged.
void FinishQueuedWork(Backend& backend);

}  // namespace hadal
