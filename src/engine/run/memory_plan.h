// Divides a machine's memory among weights, activations, scratch and cache before any is used.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "backend/backend.h"
#include "cache/cache_store.h"
#include "cache/page_cache.h"
#include "engine/options.h"
#include "engine/run/step_limits.h"
#include "engine/step.h"
#include "model/model.h"

namespace hadal {

// What is left over holds graphs, kernels and the vendor libraries' own memory.
inline constexpr double kDefaultMemoryFraction = 0.9;

// Beyond this, positions would not fit their 32-bit indices.
inline constexpr int64_t kMaxPages = std::numeric_limits<int32_t>::max() / kPageTokens;

// A step with no more prompt tokens than one of these leaves the scratch and activations of larger
// steps to experts.
inline constexpr std::array kStepSizes = {1024, kUsualGpuChunk};

// The most pages that move together.
inline constexpr int kMostParcelPages = 64;

// Each has its own buffers, so that a slow disk keeps none from another server.
enum class Lane { kIn, kToDisk, kToServer };
inline constexpr int kNumLanes = 3;

// The host's buffers for pages that leave or enter the process. One takes a parcel.
struct BufferPlan {
  int num_pages = 0;
  int64_t bytes = 0;
  std::array<int, kNumLanes> counts{};

  int num_buffers() const { return counts[0] + counts[1] + counts[2]; }
};

struct MemoryPlan {
  Economy economy;
  StepLimits limits;
  PageCacheOptions cache;
  CacheLayout layout;
  BufferPlan buffers;

  // Of the device.
  int64_t free_bytes = 0;
  int64_t budget_bytes = 0;
  int64_t weight_bytes = 0;      // Without a store's experts.
  int64_t activation_bytes = 0;  // With logits and the other buffers of a step.
  int64_t scratch_bytes = 0;
  int64_t ring_bytes = 0;
  int64_t page_bytes = 0;
  int64_t expert_bytes = 0;  // A store's slots. On the CPU, these are the host's.

  // Of a store.
  TierPlan tiers;
  bool lends = false;  // Idle memory of the device holds experts too.
  std::array<int64_t, kStepSizes.size()> step_scratch_bytes = {};  // What each of those needs.
  int64_t lent_bytes = 0;  // About what is idle in the smallest steps, without the cache.

  // Of the host, for this rank.
  int64_t host_free_bytes = 0;
  int64_t host_weight_bytes = 0;  // Unless they are among the device's.

  int64_t FixedBytes() const {
    return weight_bytes + expert_bytes + activation_bytes + scratch_bytes + tiers.staging_bytes +
           ring_bytes;
  }
  int64_t TotalBytes() const { return FixedBytes() + page_bytes; }
  // The most that spilled pages, snapshots and buffers take.
  int64_t HostBytes() const;
};

// `model` is not loaded, and is planned anew where that helps. Routed experts that do not fit go to
// host memory, and then stay on the disk. The plan is at least as thrifty as `least`. Throws
// kOutOfMemory, with the sizes, if it still cannot fit.
MemoryPlan PlanMemory(const EngineOptions& options, Backend& backend, Model& model,
                      const Economy& least = {.level = Economy::kFirstLevel});

// Such as "weights 29.3 GiB, activations 1.2 GiB, scratch 640.0 MiB, cache 40.1 GiB".
std::string DescribeMemory(const MemoryPlan& plan);

std::string FormatBytes(int64_t bytes);

}  // namespace hadal
