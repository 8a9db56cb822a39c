// A gate and its `up` that no one kernel takes together. A GGUF may give them different types.
#pragma once

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu {

inline bool IsUnlikePair(const Gemm& gemm) {
  return gemm.gated() && !gemm.weight.SharesKernelWith(gemm.up);
}

// As two products, and then their SwiGLU.
void RunUnlikePair(Stream& stream, const Gemm& gemm);

}  // namespace hadal::gpu
