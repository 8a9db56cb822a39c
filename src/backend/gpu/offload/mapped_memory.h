// Large host allocations that the GPU reaches at the same addresses.
#pragma once

#include <cstddef>

#include "backend/backend.h"

namespace hadal::gpu {

// Zeroed and pinned. Throws kOutOfMemory.
Buffer AllocateMapped(size_t bytes);

}  // namespace hadal::gpu
