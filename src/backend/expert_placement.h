// Routed experts that are divided between a device's memory and the host's. The thread that uses
// the back end uses this too, and the back end and the experts' memory must outlive it.
#pragma once

#include <cstdint>
#include <string>

#include "backend/dense_ops.h"

namespace hadal {

// One layer's FeedForwardArgs::experts and host_experts.
struct SplitExperts {
  int n_routed_experts = 0;
  int top_k = 0;
  Ffn experts;
  Ffn host_experts;
};

// What computes host experts in a step with few tokens. The device reads them over its link.
enum class HostExpertWorkers { kBoth, kCpu, kDevice };

struct PlacementOptions {
  HostExpertWorkers workers = HostExpertWorkers::kBoth;
  int num_threads = 1;
  int swap_interval = 16;  // In calls of Rebalance; 0: experts stay where they are.
};

// Totals since the start. The bytes are those of the steps in which the CPU takes part.
struct HostExpertStats {
  int64_t cpu_bytes = 0;   // Of the experts that the CPU computed.
  double cpu_seconds = 0;  // From seeing a request to answering it.
  int64_t link_bytes = 0;  // Of those that the device read from host memory meanwhile.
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
  // Bytes per second that a plain read of the host experts reaches. No step may be running.
  virtual double MeasureHostBandwidth(int num_threads) const = 0;
  // The CPU's kernels and threads, and the speeds by which work is divided.
  virtual std::string Describe() const = 0;
};

}  // namespace hadal
