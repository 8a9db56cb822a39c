// Tells a matrix's number format from its own tensors. Configs cannot be trusted with this: they
// leave out the modules that were not quantised.
#pragma once

#include <cstdint>

#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"

namespace hadal {

struct MatrixTensors {
  const StoredTensor& values;
  const StoredTensor* scales = nullptr;
  const StoredTensor* tensor_scale = nullptr;
};

// The [rows, cols] matrix that these make up. Throws if the shapes are another matrix's, or the
// format is one that Hadal lacks.
StoredMatrix DetectMatrix(const MatrixTensors& tensors, int64_t rows, int64_t cols);

}  // namespace hadal
