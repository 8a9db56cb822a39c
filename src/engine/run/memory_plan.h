// Divides a machine's memory among weights, activations, scratch and cache before any is used.
#pragma once

#include <cstdint>
#include <string>

#include "backend/backend.h"
#include "cache/cache_store.h"
#include "cache/page_cache.h"
#include "engine/options.h"
#include "engine/step.h"
#include "model/model.h"

namespace hadal {

// What is left over holds graphs, kernels and the vendor libraries' own memory.
inline constexpr double kDefaultMemoryFraction = 0.9;

struct MemoryPlan {
  StepLimits limits;
  PageCacheOptions cache;
  CacheLayout layout;

  // Of the device.
  int64_t free_bytes = 0;
  int64_t budget_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t activation_bytes = 0;  // With logits and the other buffers of a step.
  int64_t scratch_bytes = 0;
  int64_t ring_bytes = 0;
  int64_t page_bytes = 0;
  int64_t staging_bytes = 0;  // For one layer's host experts, in prefill.

  // Of the routed experts that are in host memory.
  int64_t host_weight_bytes = 0;
  double host_expert_share = 0;

  int64_t FixedBytes() const {
    return weight_bytes + activation_bytes + scratch_bytes + staging_bytes + ring_bytes;
  }
  int64_t TotalBytes() const { return FixedBytes() + page_bytes; }
  // The most that spilled pages and snapshots take, as they come.
  int64_t HostBytes() const;
};

// Checks the options, and throws kInvalidArgument naming the flag.
ModelOptions ModelOptionsFor(const EngineOptions& options, const BackendInfo& backend);

// `model` was made with ModelOptionsFor(options), and is not loaded. Routed experts that do not fit
// are assigned to host memory. Throws kOutOfMemory, with the sizes, if it still cannot fit.
MemoryPlan PlanMemory(const EngineOptions& options, Backend& backend, Model& model);

// Such as "weights 29.3 GiB, activations 1.2 GiB, scratch 640.0 MiB, cache 40.1 GiB".
std::string DescribeMemory(const MemoryPlan& plan);

std::string FormatBytes(int64_t bytes);

}  // namespace hadal
