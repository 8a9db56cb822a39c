// Finds out what the current GPU can do.
#pragma once

#include <cstddef>

#include "backend/gpu/core/stream.h"

namespace hadal::gpu {

enum class BuiltKernels { kNone, kPortable, kHopper };

// Which of this build's kernels the GPU can run.
BuiltKernels FindBuiltKernels();

// The best bytes per second of a few plain reads of `buffer`, which is overwritten. Waits for them.
double MeasureReadBandwidth(Stream& stream, void* buffer, size_t bytes);

}  // namespace hadal::gpu
