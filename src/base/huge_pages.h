// Memory straight from the system, in huge pages where it has them. The heap's memory may already
// be in small ones.
#pragma once

#include <cstddef>
#include <memory>

namespace hadal {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// Zeros that start at a huge page, and take no memory until they are touched. Core dumps leave them
// out. Throws kOutOfMemory.
std::shared_ptr<std::byte> MapHugePages(size_t bytes);

}  // namespace hadal
