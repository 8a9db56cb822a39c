// A chip's kernels that have never run on it are tried against the portable ones before any use.
#pragma once

#include "backend/gpu/core/stream.h"

namespace hadal::gpu {

// Takes those that disagree out of the stream's table, each with a line in the log.
void CheckChipKernels(Stream& stream);

}  // namespace hadal::gpu
