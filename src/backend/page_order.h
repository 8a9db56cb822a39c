// The order of the bytes inside a page. What leaves the process has one entry after another, as
// reference/cache_entry.h defines them, whatever order its back end keeps. Any thread may call
// these.
#pragma once

#include <cstddef>
#include <span>

#include "backend/batch.h"

namespace hadal {

enum class PageOrder {
  kEntries,
  // Likewise, but a page of packed index keys has all their values and then all their scales, and a
  // word of E2M1 has its even values in the low half. See gpu/indexer/index_vector.cuh.
  kSplitKeys,
};

// Each converts one pool's part of a page. `out` is as large as `page`, and apart from it.
void ToEntryOrder(PageOrder order, CacheFormat format, std::span<const std::byte> page,
                  std::byte* out);
void FromEntryOrder(PageOrder order, CacheFormat format, std::span<const std::byte> page,
                    std::byte* out);

}  // namespace hadal
