#include "checkpoint/row_cache.h"

#include <algorithm>

#include "base/huge_pages.h"
#include "base/portable.h"

namespace hadal {

RowCache::RowCache(int64_t rows, int64_t row_bytes)
    : row_bytes_(row_bytes),
      sets_(CeilDiv(rows, kWays)),
      bytes_(MapHugePages(sets_.size() * kWays * row_bytes)) {}

RowCache::Entry RowCache::Place(int32_t row) {
  const int64_t index = row % std::ssize(sets_);
  std::array<Way, kWays>& set = sets_[index];
  auto* way = std::ranges::find(set, row, &Way::row);
  const bool filled = way != set.end();
  if (!filled) {
    way = std::ranges::max_element(set, {}, [&](const Way& other) { return round_ - other.round; });
    if (way->round == round_) return {};
  }
  *way = {row, round_};
  return {bytes_.get() + (index * kWays + (way - set.begin())) * row_bytes_, filled};
}

void RowCache::Clear() { std::ranges::fill(sets_, std::array<Way, kWays>{}); }

}  // namespace hadal
