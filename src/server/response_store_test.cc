#include "server/response_store.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/testing/errors.h"
#include "server/testing/script.h"
#include "server/testing/toy.h"

namespace hadal {
namespace {

StoredResponse OfAMegabyte(std::string id, std::string previous_id = "") {
  return {std::move(id), std::move(previous_id), std::string(1'000'000, ' ')};
}

TEST(ResponseStoreTest, DropsWhatWasUsedLongestAgoButNotTheStartOfALiveChain) {
  ResponseStore store(3'500'000);
  store.Put("", OfAMegabyte("first"));
  store.Put("", OfAMegabyte("other"));
  store.Put("", OfAMegabyte("second", "first"));
  store.Put("", OfAMegabyte("third", "second"));
  EXPECT_EQ(store.Find("", "other"), nullptr);
  ASSERT_EQ(store.FindChain("", "third").size(), 3);
  EXPECT_EQ(store.FindChain("", "third").front()->id, "first");
  EXPECT_TRUE(store.Erase("", "second"));
  EXPECT_TRUE(store.FindChain("", "third").empty());
}

TEST(ResponseStoreTest, ABusyKeyDoesNotPushOutAQuietOne) {
  ResponseStore store(3'500'000);
  store.Put("quiet", OfAMegabyte("kept"));
  for (int i = 0; i < 9; ++i) store.Put("busy", OfAMegabyte(std::to_string(i)));
  EXPECT_NE(store.Find("quiet", "kept"), nullptr);
  EXPECT_EQ(store.Find("busy", "kept"), nullptr);
  EXPECT_EQ(store.Find("busy", "6"), nullptr);
}

Json Respond(const Json& body) {
  Script script(ReadOwnResponse, body);
  script.Say("Yes.", FinishReason::kStop);
  return script.Whole();
}

TEST(StoredResponsesTest, AChainAndReferencesGiveThePromptOfTheWholeHistory) {
  Json first = Respond({{"input", "a"}, {"instructions", "Not carried over."}});
  Json second = Respond({{"input", "b"}, {"previous_response_id", first["id"]}});
  const auto user = [](const char* text) { return Json{{"role", "user"}, {"content", text}}; };
  const Json reference = {{"type", "item_reference"}, {"id", second["output"][0]["id"]}};
  const Json replayed = {user("a"), first["output"][0], user("b"), reference, user("c")};
  const std::string prompt = Script(ReadOwnResponse, {{"input", replayed}}).NextPrompt();
  EXPECT_TRUE(prompt.ends_with("Yes.<｜end▁of▁sentence｜><｜User｜>c<｜Assistant｜></think>"));
  EXPECT_EQ(Script(ReadOwnResponse, {{"input", "c"}, {"previous_response_id", second["id"]}})
                .NextPrompt(),
            prompt);
}

TEST(StoredResponsesTest, ALongChainIsLeftToAThreadForLargerRequests) {
  const Json next = {{"input", "b"}, {"previous_response_id", Respond({{"input", "a"}})["id"]}};
  EXPECT_THROW(ReadResponse(Field(next), Toy(), {.most_recalled_bytes = 10}), RecallsMore);
}

TEST(StoredResponsesTest, OnlyItsOwnKeyReachesAResponseUntilItIsDeleted) {
  Json response = Respond({{"input", "a"}});
  const std::string id = response["id"];
  const Json next = {{"input", "b"}, {"previous_response_id", id}};
  const Json reference = {{"input", {{{"id", response["output"][0]["id"]}}}}};
  const Caller other = {.key_name = "other", .method = "DELETE", .item = id};
  EXPECT_TRUE(FailsWith("not found", [&] { ReadResponse(Field(next), Toy(), other); }));
  EXPECT_TRUE(FailsWith("no stored", [&] { ReadResponse(Field(reference), Toy(), other); }));
  EXPECT_TRUE(FailsWith("is stored", [&] { GetOrDeleteResponse(Toy(), other); }));
  EXPECT_EQ(GetOrDeleteResponse(Toy(), {.method = "GET", .item = id}), response);
  GetOrDeleteResponse(Toy(), {.method = "DELETE", .item = id});
  EXPECT_EQ(Toy().responses().Find("", id), nullptr);
  EXPECT_EQ(Toy().responses().Find("", Respond({{"input", "a"}, {"store", false}})["id"]), nullptr);
}

}  // namespace
}  // namespace hadal
