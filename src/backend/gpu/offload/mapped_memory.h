// Large host allocations that the GPU reaches at the same addresses.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "backend/backend.h"

namespace hadal::gpu {

// Drivers refuse to pin 512 GiB at once.
inline constexpr int64_t kMostBytesPinnedAtOnce = int64_t{32} << 30;

// Zeroed, and pinned in these consecutive pieces, of which all but the last are whole pages. No
// copy may span two. `node` is as for experts::PlaceOnNodes. Throws kOutOfMemory.
Buffer AllocateMapped(std::span<const int64_t> pieces, std::optional<int> node = std::nullopt);

}  // namespace hadal::gpu
