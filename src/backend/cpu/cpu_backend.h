// The fast back end for the host's own cores. Activations are float32, except that products with
// MXFP4 weights round them to 8 bits in blocks of 32.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace hadal {

// With 0 threads, it takes one for each core that the process may use.
std::unique_ptr<Backend> CreateCpuBackend(int num_threads);

}  // namespace hadal
