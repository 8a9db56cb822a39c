// What the routing kernel does for a layer of the expert store: it looks up where each tile's
// expert is, and posts those that the CPU is to compute. Combine then waits for them. So such a
// layer has no more kernels than any other, and a step is still one graph.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/experts/mailbox.h"
#include "base/tensor.h"

namespace hadal::gpu {

// In device memory, zero at first. The counts only rise, and wrap around.
struct StoreCounters {
  uint32_t ops;
  uint32_t steps;        // Ops of the store's first layer.
  uint32_t device_rows;  // These two are of the ops that post.
  uint32_t other_rows;
  uint32_t link_tiles;  // Computed whole from host memory.
  uint32_t gpu_first;   // Requests that the GPU had to wait for,
  uint32_t cpu_first;   // and those that it did not.
  // Over the backbone's layers that post: the tokens of the first, and tiles not on the device.
  uint32_t tokens;
  uint32_t misses;
  uint32_t num_posted;
  // Of the latest op.
  uint32_t awaited;     // The number of its request; 0 if it made none.
  int32_t timed_token;  // Whose block counts who was first; -1 for none.
};

enum class RowSource : uint8_t { kGpu, kCpu, kBoth };

struct HandOver {
  StoreCounters* counters = nullptr;
  int layer = 0;
  bool drafter = false;

  // Without `places` the op is only counted, and its tiles keep their groups.
  const int32_t* places = nullptr;  // [groups], as in experts::Directory
  uint32_t* uses = nullptr;         // [groups]: each tile adds 1
  const experts::TileCosts* costs = nullptr;
  HostExpertWorkers workers = HostExpertWorkers::kBoth;
  int width = 0;  // An expert's hidden channels.
  float swiglu_limit = 0;
  experts::Mailbox mailbox;
  Tensor x;                          // [T, d], BF16
  int num_rows = 0;                  // Of all tiles.
  RowSource* row_sources = nullptr;  // [num_rows], which must last until Combine

  HADAL_HOST_DEVICE bool absent() const { return counters == nullptr; }
  HADAL_HOST_DEVICE bool posts() const { return places != nullptr; }
  size_t SharedBytes(int num_tiles) const { return posts() ? 2 * sizeof(int32_t) * num_tiles : 0; }
};

}  // namespace hadal::gpu
