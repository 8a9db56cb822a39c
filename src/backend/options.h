// Which back end is wanted.
#pragma once

#include <cstdint>

namespace hadal {

enum class Device { kAuto, kCuda, kHip, kCpu, kReference };
enum class KernelSet { kAuto, kPortable, kFp8, kSm120 };

struct BackendOptions {
  Device device = Device::kAuto;
  KernelSet kernels = KernelSet::kAuto;
  int num_threads = 0;  // Of the CPU back end. 0: one for each core that the process may use.
  int gpu_index = 0;    // Other than 0, the back end serves only the thread that made it.
  // If not 0, the back end stands for a Hopper GPU with this much free memory. It needs no device,
  // and only tells sizes.
  int64_t planned_gpu_bytes = 0;
};

}  // namespace hadal
