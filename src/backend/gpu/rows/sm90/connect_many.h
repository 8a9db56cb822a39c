// Hopper's mHC for many tokens.
#pragma once

#include "backend/dense_ops.h"
#include "backend/gpu/core/stream.h"

namespace hadal::gpu::sm90 {

// Returns false, and does nothing, where the portable kernels are better.
bool ConnectMany(Stream& stream, const HyperConnectArgs& args);

}  // namespace hadal::gpu::sm90
