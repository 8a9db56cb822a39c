// From an engine's options to the sizes of its steps, and to the model's options.
#pragma once

#include <optional>

#include "engine/options.h"
#include "engine/step.h"
#include "model/model.h"

namespace hadal {

inline constexpr int kUsualGpuChunk = 8192;

// What a plan gives up, of whatever no flag fixes. Ranks must agree on it.
struct Economy {
  static constexpr int kFirstLevel = -2;
  static constexpr int kLastLevel = 6;

  // Each level takes less memory than the one before: first a smaller chunk, then less staging and
  // fewer requests at once, and last no drafter. Below 0, a prompt that runs alone gets larger
  // chunks than usual.
  int level = 0;
  bool stores_experts = false;

  bool little_staging() const { return level >= 3; }
  bool operator==(const Economy&) const = default;
};

// Checks the options, and throws kInvalidArgument naming the flag.
ModelOptions ModelOptionsFor(const EngineOptions& options, const BackendInfo& backend,
                             const Economy& economy = {});

// All but the context length. `model` was planned for the same options and economy. By default the
// slots' rings take at most a quarter of `spare_bytes`.
StepLimits LimitsFor(const EngineOptions& options, const BackendInfo& backend,
                     const Economy& economy, const ModelPlan& model, int64_t spare_bytes);

// The drafts of every step, unless they follow acceptance.
std::optional<int> FixedDepth(const EngineOptions& options, const StepLimits& limits);

// AcceptArgs::simulated_chance.
float SimulatedChance(const EngineOptions& options, const StepLimits& limits);

}  // namespace hadal
