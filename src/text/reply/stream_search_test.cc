#include "text/reply/stream_search.h"

#include <gtest/gtest.h>

namespace hadal {
namespace {

TEST(StreamSearchTest, SearchesShareTheirTablesButNotTheirProgress) {
  const SearchPatterns patterns = {"end", "stop"};
  StreamSearch first(patterns);
  StreamSearch second(patterns);
  EXPECT_EQ(&first.pattern(1), &second.pattern(1));

  std::string released;
  std::string_view text = "a st";
  EXPECT_EQ(first.Feed(text, released), std::nullopt);
  text = "op";
  EXPECT_EQ(second.Feed(text, released), std::nullopt);
  text = "op!";
  EXPECT_EQ(first.Feed(text, released), 1);
  EXPECT_EQ(text, "!");
}

}  // namespace
}  // namespace hadal
