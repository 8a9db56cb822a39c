// What a single rank and each of several work out alike when they start.
#pragma once

#include "engine/draft_policy.h"
#include "engine/engine.h"
#include "engine/memory_plan.h"

namespace hadal {

EngineInfo InfoOf(const Backend& backend, const ModelConfig& config, const MemoryPlan& plan);

StepCost StepCostOf(const Model& model, const BackendInfo& backend);

int MaxGraphSequences(const EngineOptions& options, const BackendInfo& backend,
                      const StepLimits& limits);

// Writes a line every few seconds.
LoadProgress LogLoadProgress();

}  // namespace hadal
