// Describes packed weights to Hopper's copy engine, whatever the size of their units.
#pragma once

#include "backend/gpu/core/tensor_map.h"

namespace hadal::gpu {

// A box is at most kLargeBoxBytes wide, so a unit counts as this many equal parts.
int UnitParts(int unit_bytes);

// For boxes of one unit of `box_rows` strips, at (0, part, strip, group). `units` is the first
// group, as kU8 with a strip for a row.
CUtensorMap MapUnits(const Tensor& units, int unit_bytes, int groups, int64_t group_bytes,
                     int box_rows);

}  // namespace hadal::gpu
