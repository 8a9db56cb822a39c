// Describes tensors to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "base/tensor.h"

namespace hadal::gpu {

// For boxes of `box_rows` x 64 values, which arrive in the layout of sm90::SwizzledOperand. What
// lies outside the tensor reads as zero.
CUtensorMap MapSwizzledBoxes(const Tensor& tensor, int box_rows);

// For boxes of `box_rows` x kLargeBoxBytes of a kU8 tensor, which arrive as they are. Columns count
// in words of kLargeBoxWordBytes. The tensor is the first of several groups, `group_bytes` apart.
inline constexpr int kLargeBoxWordBytes = 8;
inline constexpr int kLargeBoxBytes = 256 * kLargeBoxWordBytes;
CUtensorMap MapLargeBoxes(const Tensor& bytes, int groups, int64_t group_bytes, int box_rows);

}  // namespace hadal::gpu
