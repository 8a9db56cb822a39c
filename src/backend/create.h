// Chooses a back end for this machine.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"

namespace hadal {

// kAuto takes a usable GPU, or else the CPU, and logs which and why. A device that was asked for by
// name and cannot be used throws kUnavailable.
std::unique_ptr<Backend> CreateBackend(const BackendOptions& options);

}  // namespace hadal
