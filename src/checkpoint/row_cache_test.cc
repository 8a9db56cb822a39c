#include "checkpoint/row_cache.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <set>

namespace hadal {
namespace {

TEST(RowCache, ReplacesTheRowThatWasUsedLongestAgo) {
  RowCache cache(8, 1);
  for (const int32_t row : {0, 1, 2, 3, 4, 5, 6, 7, 0, 8}) {
    cache.Begin();
    cache.Place(row);
  }
  cache.Begin();
  for (const int32_t row : {0, 2, 3, 4, 5, 6, 7, 8}) EXPECT_TRUE(cache.Place(row).filled) << row;
  EXPECT_EQ(cache.Place(1).bytes, nullptr);
}

TEST(RowCache, GivesEachRowOfARoundItsOwnBytes) {
  std::mt19937 random(1);
  RowCache cache(32, sizeof(int32_t));
  int hits = 0;
  for (int round = 0; round < 500; ++round) {
    std::set<int32_t> rows;
    for (auto count = random() % 80; count > 0; --count)
      rows.insert(static_cast<int32_t>(random() % 90));
    cache.Begin();
    std::vector<std::pair<int32_t, RowCache::Entry>> entries;
    entries.reserve(rows.size());
    for (const int32_t row : rows) entries.emplace_back(row, cache.Place(row));
    for (const auto& [row, entry] : entries) {
      if (entry.bytes != nullptr && !entry.filled) std::memcpy(entry.bytes, &row, sizeof(row));
      hits += entry.filled;
    }
    for (const auto& [row, entry] : entries) {
      if (entry.bytes == nullptr) continue;
      ASSERT_EQ(std::memcmp(entry.bytes, &row, sizeof(row)), 0) << row;
    }
  }
  EXPECT_GT(hits, 1000);
}

}  // namespace
}  // namespace hadal
