// The back end for one GPU. It is built once for each vendor, and a program links one of them.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/create.h"

namespace hadal {

// Throws kUnavailable, with the reason, when there is no GPU that this build has kernels for.
std::unique_ptr<Backend> CreateGpuBackend(const BackendOptions& options);

}  // namespace hadal
