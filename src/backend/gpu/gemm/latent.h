// MLA's products with kv_b_proj, for each head at once. All tensors are
// BF16.
#pragma once

#include "backend/attention_ops.h"
#include "backend/gpu/core/stream.h"
#include "base/tensor.h"

namespace hadal::gpu {

// Multiplies the first kNopeDim values of each head by the transposed key half.
// q: [T, heads * (kNopeDim + kRopeDim)]. out: [T, heads * n] with n >= kLatentDim, a multiple of 8;
// the first kLatentDim values of each head are written.
void AbsorbQueries(Stream& stream, const LatentUp& kv_b, const Tensor& q, const Tensor& out);

// Multiplies by the value half. latents: [T, heads * kLatentDim]. out: [T, heads * kNopeDim].
void ExpandValues(Stream& stream, const LatentUp& kv_b, const Tensor& latents, const Tensor& out);

// Keys and values of `num_heads` heads from `first_head` on.
// latents: [T, kLatentDim]. out: [T, num_heads * 2 * kNopeDim], each head's key before its value.
void ExpandLatents(Stream& stream, const LatentUp& kv_b, int first_head, int num_heads,
                   const Tensor& latents, const Tensor& out);

}  // namespace hadal::gpu
