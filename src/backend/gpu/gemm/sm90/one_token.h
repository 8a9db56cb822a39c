// The experts of a single token: those that it was routed to, and the shared ones.
#pragma once

#include <span>

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu::sm90 {

// ChipKernels::run_one_token.
bool RunOneToken(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second);

}  // namespace hadal::gpu::sm90
