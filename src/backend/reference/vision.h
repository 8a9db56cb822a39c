// The definitions of the ops in backend/vision_ops.h, a row at a time.
#pragma once

#include <cstdint>

#include "backend/vision_ops.h"

namespace hadal::reference {

void EmbedPatch(const EmbedPatchesArgs& args, int64_t patch);
void GatherCell(const GatherCellsArgs& args, int64_t cell);
void GeluOfRow(const Tensor& x, int64_t row);

// The first step of PatchAttention, for one patch's queries and keys.
void RotatePatch(const PatchAttentionArgs& args, int64_t patch);
// It allocates.
void PatchAttention(const PatchAttentionArgs& args);

}  // namespace hadal::reference
