// Undoes, exactly, what llama.cpp's converter does to the layout of some matrices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "checkpoint/stored_matrix.h"

namespace hadal {

// A matrix that owns its values. Moving it keeps them where they are.
struct RearrangedMatrix {
  StoredMatrix matrix;
  std::vector<std::byte> values;
};

// In F32.
RearrangedMatrix Widened(const StoredMatrix& matrix);

// Where Llama's Q and K have the row that safetensors have at `row`.
int64_t PairedRow(int64_t row, int head_dim);
// Whole heads of those, in safetensors' order and in their own format.
RearrangedMatrix Unpaired(const StoredMatrix& heads, int head_dim);

}  // namespace hadal
