// Tells a matrix's number format from its own tensors. Configs cannot be trusted with this: they
// leave out the modules that were not quantised.
#pragma once

#include <cstdint>

#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"

namespace hadal {

// The [rows, cols] matrix that `values` and `scales`, which may be null, make up. Throws if the
// shapes are another matrix's, or the format is one that Hadal lacks.
StoredMatrix DetectMatrix(const StoredTensor& values, const StoredTensor* scales, int64_t rows,
                          int64_t cols);

}  // namespace hadal
