// How a kernel waits for the host.
#pragma once

#include "backend/experts/mailbox.h"
#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// Returns whether it had to wait. After about kSeconds it marks the mailbox and traps, which fails
// all later work.
template <int kSeconds, typename Question>
__device__ inline bool AwaitAnswer(experts::Correspondence<Question>& header, uint32_t number) {
  constexpr int64_t kTimeOutCycles = kSeconds * int64_t{2'000'000'000};
  const int64_t start = clock64();
  bool waited = false;
  for (; *static_cast<volatile uint32_t*>(&header.answered) != number; waited = true) {
    if (clock64() - start < kTimeOutCycles) continue;
    *static_cast<volatile uint32_t*>(&header.gave_up) = number;
    __threadfence_system();
    __trap();
  }
  __threadfence_system();
  return waited;
}

}  // namespace hadal::gpu
