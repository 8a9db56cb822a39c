// Which part of a model a rank holds.
//
// Feed-forward layers are divided among all ranks. For attention the ranks form `dp_size` groups,
// each with its own sequences, and a group's ranks divide the heads.
#pragma once

#include <functional>
#include <span>

namespace hadal {

struct Sharding {
  int rank = 0;
  int tp_size = 1;  // All ranks.
  int dp_size = 1;  // These two divide tp_size.
  int ep_size = 1;  // The least number of ways that routed experts are dealt out whole.

  int group_size() const { return tp_size / dp_size; }
  int group() const { return rank / group_size(); }
  int rank_in_group() const { return rank % group_size(); }
};

// The rows that each group has in a pass: counts[group] * rows_per_count. With no counts, every
// group has as many as this one.
struct GroupRows {
  std::span<const int> counts;
  int rows_per_count = 1;
};

// Some consecutive heads, experts or channels.
struct Slice {
  int first = 0;
  int count = 0;

  Slice Times(int width) const { return {first * width, count * width}; }
  bool Contains(int index) const { return index >= first && index < first + count; }
};

// One of `ways` parts of `total` items, cut at multiples of `granule` and as even as that allows.
// The last parts may be empty.
Slice SliceOf(int total, int ways, int part, int granule = 1);

// The largest divisor of `ranks` that `allows` takes, or else 1.
int MostWays(int ranks, const std::function<bool(int ways)>& allows);

// How a group's ranks divide the heads of one layer. With fewer ways than ranks, several ranks
// hold each part.
struct HeadCut {
  int ways = 1;
  int part = 0;

  Slice Of(int total) const { return SliceOf(total, ways, part); }
};

}  // namespace hadal
