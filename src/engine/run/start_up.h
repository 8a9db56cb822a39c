// What follows from a model and its memory plan, for those who start an engine.
#pragma once

#include "cache/portable_layout.h"
#include "engine/engine.h"
#include "engine/run/memory_plan.h"
#include "engine/schedule/draft_policy.h"

namespace hadal {

EngineInfo InfoOf(const EngineOptions& options, const Backend& backend, const ModelConfig& config,
                  const MemoryPlan& plan);

// What is made up in a run with these options, for every output to say.
std::vector<std::string> SimulationsOf(const EngineOptions& options);

PortableLayout PortableLayoutOf(const ModelPlan& model, const MemoryPlan& plan);

StepCost StepCostOf(const Model& model, const BackendInfo& backend);

int MaxGraphSequences(const EngineOptions& options, const BackendInfo& backend,
                      const MemoryPlan& plan);

void LogPlan(const EngineOptions& options, const Model& model, const MemoryPlan& plan);

}  // namespace hadal
