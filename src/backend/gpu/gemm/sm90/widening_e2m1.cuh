// The widening kernel that takes only MXFP4.
#pragma once

#include "backend/gpu/gemm/sm90/decoding_plan.cuh"

namespace hadal::gpu::sm90 {

// The plan's tiles must have two halves.
void WidenE2m1Tiles(Stream& stream, const DecodingPlan& plan);

}  // namespace hadal::gpu::sm90
