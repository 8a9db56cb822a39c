// What weights.cu does, for matrices of Element::kBlocks.
#pragma once

#include "backend/dense_ops.h"
#include "backend/gpu/core/stream.h"
#include "backend/packed_layout.h"

namespace hadal::gpu {

// `rows` is in the device's memory, and becomes those of the group from `first_strip` on.
void PackBlocks(Stream& stream, const PackedMatrix& matrix, int group, int first_strip,
                const StoredMatrix& rows);

void FillBlocks(Stream& stream, const PackedMatrix& matrix, uint64_t seed, float deviation);

void TransposeBlockKeys(Stream& stream, const PackedMatrix& kv_b, const PackedMatrix& keys);

void EmbedBlocks(Stream& stream, const PackedMatrix& table, const EmbedArgs& args);

}  // namespace hadal::gpu
