// The attention kernels for Hopper's warpgroup matrix instructions.
#pragma once

#include "backend/gpu/attention/flash.h"
#include "backend/gpu/attention/shared_kv.h"

namespace hadal::gpu::sm90 {

// FlashPrefill for expanded MLA.
void MlaPrefill(Stream& stream, const FlashArgs& args, const SegmentTable& table);

// Whether there are enough rows and entries for tiles of 64 x 64 to pay.
bool PrefersWideTiles(const Stream& stream, const SharedKvArgs& args);

// AttendSharedKv with such tiles. The rows' entries must have been stored.
void AttendWide(Stream& stream, const SharedKvArgs& args);

}  // namespace hadal::gpu::sm90
