#include "model/sharding.h"

#include <algorithm>

#include "base/portable.h"

namespace hadal {

Slice SliceOf(int total, int ways, int part, int granule) {
  const int granules = CeilDiv(total, granule);
  const auto start = [&](int index) {
    return std::min(total, (granules / ways * index + std::min(index, granules % ways)) * granule);
  };
  return {start(part), start(part + 1) - start(part)};
}

int MostWays(int ranks, const std::function<bool(int ways)>& allows) {
  for (int ways = ranks; ways > 1; --ways) {
    if (ranks % ways == 0 && allows(ways)) return ways;
  }
  return 1;
}

}  // namespace hadal
