// Describes a BF16 tensor to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "base/tensor.h"

namespace hadal::gpu {

// For boxes of `box_rows` x 64 values, which arrive in the layout of sm90::SwizzledOperand. What
// lies outside the tensor reads as zero.
CUtensorMap MapSwizzledBoxes(const Tensor& tensor, int box_rows);

}  // namespace hadal::gpu
