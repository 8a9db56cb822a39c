// How experts that are not on the device are computed and moved.
#pragma once

namespace hadal {

// What computes the host's experts. The device reads them over its link.
enum class HostExpertWorkers { kBoth, kCpu, kDevice };

struct PlacementOptions {
  HostExpertWorkers workers = HostExpertWorkers::kBoth;
  int swap_interval = 1;  // Experts move in one step of this many; 0: they stay where they are.
  bool churn = false;     // For checks: they move whether that pays or not.
};

}  // namespace hadal
