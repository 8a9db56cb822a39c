// Pages and snapshots as they are stored and sent: the same bytes for every back end and any number
// of ranks. A page is each pool's entries in turn, and a snapshot each ring's latest entries, the
// oldest first. Any thread may use this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/batch.h"
#include "backend/page_order.h"

namespace hadal {

// Some consecutive pages of a sequence, or else the snapshot after its first `first_page` pages.
struct Parcel {
  int32_t first_page = 0;
  int32_t num_pages = 0;

  bool is_snapshot() const { return num_pages == 0; }
  int end_page() const { return first_page + num_pages; }
};

// How one rank holds its pages.
struct RankShare {
  PageOrder order = PageOrder::kEntries;
  std::vector<int> parts;  // For each pool, as in PoolPlan.

  bool operator==(const RankShare&) const = default;
};

struct PortableLayout {
  struct Part {
    CacheFormat format = CacheFormat::kF32;
    int entries = 0;          // In a page, or at most in a snapshot.
    int64_t entry_bytes = 0;  // Of all ranks together.
    int ways = 1;             // As in PoolPlan.
  };

  std::vector<Part> pools;
  std::vector<Part> rings;
  int lookahead = 0;  // As in PageCacheOptions.

  int64_t BytesOf(Parcel parcel) const;
  int64_t StagedBytesOf(Parcel parcel) const;  // On one rank.
  bool has_snapshots() const { return BytesOf({.first_page = 1}) > 0; }
  // A line for each part. Layouts that are described alike have the same bytes.
  std::string Describe() const;

  // `staged` is as CacheStore leaves it: the first pool of every page, then the second, and so on.
  // A rank that holds a part of each entry reads or writes only that part of `portable`.
  void FromStaged(Parcel parcel, const RankShare& share, const std::byte* staged,
                  std::byte* portable) const;
  void ToStaged(Parcel parcel, const RankShare& share, const std::byte* portable,
                std::byte* staged) const;
};

}  // namespace hadal
