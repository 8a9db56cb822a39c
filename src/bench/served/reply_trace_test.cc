#include "bench/served/reply_trace.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"

namespace hadal {
namespace {

ReplyTrace TraceOf(double sent, const std::vector<std::pair<double, const char*>>& events) {
  ReplyTrace trace(sent);
  for (const auto& [seconds, text] : events) trace.Add(nlohmann::json::parse(text), seconds);
  return trace;
}

TEST(ReplyTraceTest, CountsIdsWhateverTheText) {
  const ReplyTrace trace = TraceOf(0, {{1, R"({"choices":[{"text":"","token_ids":[]}]})"},
                                       {2, R"({"choices":[{"text":"","token_ids":[5]}]})"},
                                       {3, R"({"choices":[{"text":"ab","token_ids":[6,7,8]}]})"},
                                       {9, R"({"choices":[],"usage":{"completion_tokens":4,
                          "prompt_tokens_details":{"cached_tokens":256}}})"}});
  EXPECT_EQ(trace.token_ids(), (std::vector{5, 6, 7, 8}));
  EXPECT_EQ(trace.cached_tokens(), 256);
  const ReplyTimes times = SummarizeReplies({&trace, 1});
  EXPECT_EQ(times.first_token_seconds, 2);
  EXPECT_EQ(times.tokens_per_second_each, 3);
  EXPECT_EQ(times.longest_gap_seconds, 1);
}

TEST(ReplyTraceTest, CountsByRunningUsageWithoutIds) {
  const ReplyTrace trace =
      TraceOf(0, {{1, R"({"choices":[{"text":""}],"usage":{"completion_tokens":2}})"},
                  {2, R"({"choices":[{"text":"a"}],"usage":{"completion_tokens":7}})"}});
  EXPECT_FALSE(trace.counts_are_estimates());
  EXPECT_EQ(SummarizeReplies({&trace, 1}).tokens_per_second_each, 5);
}

TEST(ReplyTraceTest, SharesTheTotalAmongEventsThatGiveNoCount) {
  const ReplyTrace trace = TraceOf(0, {{1, R"({"choices":[{"text":"ab"}],"usage":null})"},
                                       {2, R"({"choices":[{"text":""}]})"},
                                       {5, R"({"choices":[{"text":"","finish_reason":"length"}],
                          "usage":{"completion_tokens":6}})"}});
  EXPECT_TRUE(trace.counts_are_estimates());
  EXPECT_EQ(trace.num_tokens(), 6);
  EXPECT_EQ(SummarizeReplies({&trace, 1}).tokens_per_second_each, 3);
}

TEST(ReplyTraceTest, PartsTheTimeWhenAllDecodeFromTheWhole) {
  constexpr const char* kTwo = R"({"choices":[{"token_ids":[1,2]}]})";
  const ReplyTrace traces[] = {TraceOf(0, {{1, kTwo}, {4, kTwo}, {5, kTwo}}),
                               TraceOf(0, {{3, kTwo}, {4, kTwo}, {5, kTwo}, {7, kTwo}})};
  const ReplyTimes times = SummarizeReplies(traces);
  EXPECT_EQ(times.first_token_seconds, 2);
  EXPECT_EQ(times.slowest_first_token_seconds, 3);
  EXPECT_EQ(times.tokens_per_second_each, (4.0 / 4 + 6.0 / 4) / 2);
  EXPECT_EQ(times.tokens_per_second_overall, 14.0 / 7);
  EXPECT_EQ(times.tokens_per_second_decoding, 8.0 / 2);
  EXPECT_EQ(times.longest_gap_seconds, 3);
}

TEST(ReplyTraceTest, RefusesAMalformedEvent) {
  EXPECT_THROW(TraceOf(0, {{1, R"({"choices":[{"token_ids":["a"]}]})"}}), Error);
}

}  // namespace
}  // namespace hadal
