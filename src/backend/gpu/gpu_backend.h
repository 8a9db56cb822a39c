// The back end for one NVIDIA GPU.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/create.h"

namespace hadal {

// Throws kUnavailable, with the reason, when there is no GPU that this build has kernels for.
std::unique_ptr<Backend> CreateGpuBackend(KernelSet kernels);

}  // namespace hadal
