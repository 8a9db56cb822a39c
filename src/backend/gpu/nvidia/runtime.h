// NVIDIA's side of core/runtime.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

namespace hadal::gpu {

inline constexpr const char* kRuntimeName = "CUDA";
inline constexpr bool kIsNvidia = true;

// What a block of a portable kernel may have, on every chip from sm_80 on.
inline constexpr int kMaxSharedBytes = 99 << 10;
inline constexpr int kMaxBlockThreads = 1024;

using Bf16 = __nv_bfloat16;

}  // namespace hadal::gpu
