// Chooses a back end for this machine.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace hadal {

enum class Device { kAuto, kCuda, kHip, kCpu, kReference };
enum class KernelSet { kAuto, kPortable };

struct BackendOptions {
  Device device = Device::kAuto;
  KernelSet kernels = KernelSet::kAuto;
  int num_threads = 0;  // Of the CPU back end. 0: one for each core that the process may use.
};

// kAuto takes a usable GPU, or else the CPU, and logs which and why. A device that was asked for by
// name and cannot be used throws kUnavailable.
std::unique_ptr<Backend> CreateBackend(const BackendOptions& options);

}  // namespace hadal
