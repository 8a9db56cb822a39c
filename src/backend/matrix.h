// A weight matrix, or a stack of equal ones, in a back end's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "checkpoint/stored_matrix.h"

namespace hadal {

inline constexpr size_t kBufferAlignment = 1024;

enum class MatrixUse {
  kPlain,
  kLatentUp,    // MLA's kv_b_proj, one group per head. Its key half is also applied transposed.
  kLatentKeys,  // The key half alone, and stored transposed. It is also applied the other way.
};

struct MatrixShape {
  WeightFormat format = WeightFormat::kBf16;
  int groups = 1;  // Experts, heads or output groups.
  int rows = 0;    // Outputs of one group.
  int cols = 0;    // Inputs of one group; a multiple of FormatTraits::col_multiple.
  MatrixUse use = MatrixUse::kPlain;
};

// Borrows Backend::MatrixBytes(shape) bytes, aligned to kBufferAlignment. Only the back end knows
// their layout.
struct Matrix {
  MatrixShape shape;
  void* data = nullptr;

  bool absent() const { return shape.rows == 0; }
};

}  // namespace hadal
