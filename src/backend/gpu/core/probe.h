// Measures the current GPU.
#pragma once

#include <cstddef>

#include "backend/gpu/core/stream.h"

namespace hadal::gpu {

// The best bytes per second of a few plain reads of `buffer`, which is overwritten. Waits for them.
double MeasureReadBandwidth(Stream& stream, void* buffer, size_t bytes);

}  // namespace hadal::gpu
