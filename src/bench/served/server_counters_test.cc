#include "bench/served/server_counters.h"

#include <gtest/gtest.h>

namespace hadal {
namespace {

TEST(ServerCountersTest, GivesWhatHappenedBetweenTwoPages) {
  const ServerCounters before = ServerCounters::Parse(
      "# HELP vllm:expert_hits_total tier=\"host\" 9\n"
      "vllm:expert_hits_total{model_name=\"a} b\",tier=\"device\"} 10\n"
      "vllm:spec_decode_num_drafts_total 1\n");
  const ServerCounters after = ServerCounters::Parse(
      "vllm:expert_hits_total{model_name=\"a} b\",tier=\"device\"} 40\n"
      "vllm:expert_hits_total{tier=\"host\"} 1e1\r\n"
      "vllm:spec_decode_num_drafts_total{engine=\"0\"} 2 1700000000\n"
      "vllm:spec_decode_num_drafts_total{engine=\"1\"} 3\n"
      "vllm:spec_decode_num_accepted_tokens_total 6");
  EXPECT_EQ(after.Since(before).SharesOfHits(), (std::vector{0.75, 0.25, 0.0}));
  EXPECT_EQ(after.Since(before).TokensPerStep(), 2.5);
}

TEST(ServerCountersTest, OtherPagesSayNothing) {
  for (const char* page : {"", "<html> {", R"({"simulations": 1})", "[]"}) {
    EXPECT_TRUE(ServerCounters::Parse(page).SharesOfHits().empty());
    EXPECT_FALSE(ServerCounters::Parse(page).TokensPerStep());
    EXPECT_TRUE(ParseSimulations(page).empty());
  }
  EXPECT_EQ(ParseSimulations(R"({"simulations": ["random weights"]})"),
            std::vector<std::string>{"random weights"});
}

}  // namespace
}  // namespace hadal
