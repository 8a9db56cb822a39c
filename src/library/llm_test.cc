#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>

#include "base/testing/errors.h"
#include "hadal/hadal.h"

namespace hadal {
namespace {

using testing::HasSubstr;
using Finish = Reply::Finish;

Llm& Toy() {
  static Llm toy("examples/toy-v4", {"--device", "cpu", "--threads", "2", "--context-length", "256",
                                     "--max-running-requests", "2", "--max-queued-requests", "3"});
  return toy;
}

std::vector<ChatMessage> AskCapital(const std::string& country) {
  return {{"user", "What is the capital of " + country + "?"}};
}

TEST(Llm, AnswersInOrderAndFailsOnlyTheBadPrompts) {
  const std::vector<Reply> replies = Toy().Chat({AskCapital("Peru"),
                                                 {{"narrator", "Hello"}},
                                                 {},
                                                 {{"user", std::string(5000, '7')}},
                                                 AskCapital("Japan")},
                                                {.temperature = 0});
  ASSERT_EQ(replies.size(), 5);
  EXPECT_EQ(replies[0].text, "The capital of Peru is Lima.");
  EXPECT_EQ(replies[0].finish, Finish::kStop);
  EXPECT_NE(replies[0].reasoning, "");
  EXPECT_THAT(replies[1].error, HasSubstr("role"));
  EXPECT_THAT(replies[2].error, HasSubstr("messages"));
  EXPECT_THAT(replies[3].error, HasSubstr("context length"));
  EXPECT_EQ(replies[3].finish, Finish::kError);
  EXPECT_EQ(replies[4].text, "The capital of Japan is Tokyo.");
}

TEST(Llm, TakesMorePromptsThanItsQueueFromSeveralThreads) {
  const auto batch = [] {
    return Toy().Complete(std::vector<std::string>(12, "The"), {.max_tokens = 2, .temperature = 0});
  };
  std::future<std::vector<Reply>> other = std::async(std::launch::async, batch);
  for (const std::vector<Reply>& replies : {batch(), other.get()}) {
    ASSERT_EQ(replies.size(), 12);
    for (const Reply& reply : replies) {
      EXPECT_EQ(reply.finish, Finish::kLength) << reply.error;
      EXPECT_EQ(reply.completion_tokens, 2);
    }
  }
}

TEST(Llm, FollowsItsOptions) {
  const auto ask = [](const GenerateOptions& options) {
    return Toy().Chat({AskCapital("Peru")}, options).at(0);
  };
  const Reply stopped = ask({.temperature = 0, .stop = {" is"}, .thinking = false});
  EXPECT_EQ(stopped.text, "The capital of Peru");
  EXPECT_EQ(stopped.reasoning, "");
  EXPECT_EQ(ask({.thinking = false, .json_schema = R"({"const": "x"})"}).text, R"("x")");
  EXPECT_THAT(ask({.json_schema = "{"}).error, HasSubstr("json_schema"));
  EXPECT_THAT(ask({.top_p = 2}).error, HasSubstr("top_p"));
  const GenerateOptions seeded = {.max_tokens = 8, .temperature = 50, .seed = 7};
  EXPECT_EQ(ask(seeded).reasoning, ask(seeded).reasoning);
}

TEST(Llm, SurvivesTextThatIsNotUtf8) {
  const Reply reply = Toy().Complete({"caf\xe9 \xff"}, {.max_tokens = 1}).at(0);
  EXPECT_EQ(reply.completion_tokens, 1) << reply.error;
}

TEST(Llm, ThrowsForBadFlagsAndFolders) {
  EXPECT_TRUE(FailsWith("--device", [] { Llm("examples/toy-v4", {"--device", "abacus"}); }));
  EXPECT_TRUE(FailsWith("one device", [] { Llm("examples/toy-v4", {"--tp", "2"}); }));
  EXPECT_TRUE(FailsWith("config.json", [] { Llm("./examples"); }));
}

}  // namespace
}  // namespace hadal
