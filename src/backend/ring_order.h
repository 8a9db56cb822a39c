// Where a slot's ring keeps each position.
//
// A snapshot is taken at a page's edge after the step that passed it, so a ring must keep the
// positions before that edge for a page more. Most rings simply are a page longer. The rows of
// overlapping groups are too large for that, so their ring sets the last group of each page apart.
#pragma once

#include "backend/batch.h"
#include "base/portable.h"

namespace hadal {

// Groups of this many tokens overlap: an entry is also made from the group before.
inline constexpr int kOverlappingRatio = 4;

struct RingOrder {
  // The ring ends with the `edge_rows` last positions of each of this many pages.
  static constexpr int kEdges = 2;

  int capacity = 0;  // With those.
  int edge_rows = 0;

  HADAL_HOST_DEVICE static constexpr int EdgeRowsFor(int ratio) {
    return ratio == kOverlappingRatio ? ratio : 0;
  }

  // The other positions go round these first rows.
  HADAL_HOST_DEVICE constexpr int circle() const { return capacity - kEdges * edge_rows; }

  HADAL_HOST_DEVICE constexpr int IndexOf(int position) const {
    if (EdgeRowOf(position) < 0) return position % circle();
    return circle() + position / kPageTokens % kEdges * edge_rows + EdgeRowOf(position);
  }

  // A position's row may be lost once the one this much later has been stored.
  HADAL_HOST_DEVICE constexpr int Lifetime(int position) const {
    return EdgeRowOf(position) < 0 ? circle() : kEdges * kPageTokens;
  }

 private:
  HADAL_HOST_DEVICE constexpr int EdgeRowOf(int position) const {
    return position % kPageTokens - (kPageTokens - edge_rows);
  }
};

// Of CompressArgs::rows, for a cache of this ratio.
HADAL_HOST_DEVICE inline RingOrder OrderOfRows(const RingCache& rows, int ratio) {
  return {rows.capacity, RingOrder::EdgeRowsFor(ratio)};
}

}  // namespace hadal
