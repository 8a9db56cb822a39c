// Routed experts that are divided between a device's memory and the host's. The thread that uses
// the back end uses this too, and the back end and the experts' memory must outlive it.
#pragma once

#include <cstdint>

#include "backend/dense_ops.h"

namespace hadal {

// One layer's FeedForwardArgs::experts and host_experts.
struct SplitExperts {
  int n_routed_experts = 0;
  Ffn experts;
  Ffn host_experts;
};

// Totals since the start, of steps with few tokens. The CPU and the link work at the same time.
struct HostExpertStats {
  int64_t cpu_bytes = 0;  // Of the experts that the CPU computed.
  double cpu_seconds = 0;
  int64_t link_bytes = 0;  // Of those that the device read from host memory.
  double link_seconds = 0;
  int64_t swaps = 0;
};

class ExpertPlacement {
 public:
  virtual ~ExpertPlacement() = default;

  // Called between steps, and not in a capture. Now and then it enqueues the exchange of host
  // experts that are often chosen for device experts that are not. Graphs stay valid.
  virtual void Rebalance() = 0;
  // Does not wait for the device.
  virtual HostExpertStats Stats() const = 0;
};

}  // namespace hadal
