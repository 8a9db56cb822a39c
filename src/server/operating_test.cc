// The parts of the server that keep it in service: keys, the loading notice, workers and reports.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <latch>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "server/api_keys.h"
#include "server/event_inbox.h"
#include "server/loading_notice.h"
#include "server/metrics.h"
#include "server/status_lines.h"
#include "server/testing/client.h"
#include "server/workers.h"

namespace hadal {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

ApiKeys KeysOfFile(std::string_view text) {
  const TempFolder folder;
  WriteFile(folder.path() / "keys", text);
  ApiKeys keys;
  keys.AddFile(folder.path() / "keys");
  return keys;
}

TEST(ApiKeysTest, AFileNamesItsKeysHoweverItWasSaved) {
  const ApiKeys keys = KeysOfFile("\xEF\xBB\xBF# Ours\r\n\r\n  a#1\t# Ann B \rb==\r\na#1\nc #");
  EXPECT_THAT(keys.Names(), ElementsAre("Ann B", "key2", "key3"));
  EXPECT_EQ(keys.Identify("BEARER  a#1", ""), "Ann B");
  EXPECT_EQ(keys.Identify("Bearer other", "b=="), "key2");
  for (const char* wrong : {"", "a", "b", "cc", "key2"}) EXPECT_FALSE(keys.Identify(wrong, wrong));
  EXPECT_EQ(ApiKeys().Identify("Bearer any", ""), "");
}

TEST(ApiKeysTest, ADoubtfulFileNeverLeavesTheServerOpen) {
  EXPECT_TRUE(FailsWith("holds no key", [] { KeysOfFile("# None yet\n\n"); }));
  EXPECT_TRUE(FailsWith("line 2: expected KEY", [] { KeysOfFile("a\nann secret\n"); }));
  EXPECT_TRUE(FailsWith("two keys have the name", [] { KeysOfFile("a # x\nb # x\n"); }));
}

TEST(LoadingNoticeTest, TellsTheProgressAndHandsItsConnectionsOn) {
  HttpServer http("127.0.0.1", 0, {});
  TestClient client(http.port());
  const auto ask = [&](const char* method, const char* path, const char* headers = "") {
    client.Send(method, path, "", headers);
    return client.Receive();
  };
  {
    LoadingNotice notice(http, {.api_keys = {"secret"}, .request_level = LogLevel::kDebug});
    EXPECT_THAT(ask("GET", "/health").body, HasSubstr("being fetched"));
    notice.SetFetched("downloaded", 1'500'000'000, 167'000'000'000);
    EXPECT_THAT(ask("GET", "/health").body, HasSubstr("1.5 of 167.0 GB downloaded"));
    notice.SetProgress(1, 4);
    const ClientResponse health = ask("GET", "/health");
    EXPECT_EQ(health.status, 503);
    EXPECT_THAT(health.body, HasSubstr(R"("progress":0.25)"));
    EXPECT_EQ(ask("POST", "/v1/messages").status, 401);
    const ClientResponse early = ask("POST", "/v1/messages", "x-api-key: secret\r\n");
    EXPECT_EQ(early.status, 503);
    EXPECT_THAT(early.head, HasSubstr("Retry-After"));
    EXPECT_THAT(early.body, testing::StartsWith(R"({"type":"error")"));
    EXPECT_THAT(early.body, HasSubstr("25%"));
    EXPECT_EQ(ask("GET", "/").status, 200);
  }
  const LoadingNotice next(http, {});
  EXPECT_THAT(ask("GET", "/health").body, HasSubstr("being fetched"));
}

TEST(WorkersTest, AShortTaskDoesNotWaitForLongOnes) {
  std::latch release(1);
  std::promise<void> ran;
  Workers workers(/*num_threads=*/2, /*max_threads=*/8);
  for (int i = 0; i < 5; ++i) workers.Post([&] { release.wait(); });
  workers.Post([&] { ran.set_value(); });
  EXPECT_EQ(ran.get_future().wait_for(60s), std::future_status::ready);
  release.count_down();
}

TEST(EventInboxTest, MergesABacklogAndLosesNothing) {
  EventInbox inbox;
  std::vector<int32_t> sent[2];
  for (int32_t token = 0; token < 1000; ++token) {
    sent[token % 2].push_back(token);
    EXPECT_EQ(inbox.Put({token % 2, 0, {.tokens = {token}, .scores = {{}}}}), token == 0);
  }
  inbox.Put({0, 0, {.finish_reason = FinishReason::kLength}});
  inbox.Put({1, 0, {.finish_reason = FinishReason::kError}});
  const std::vector<EventInbox::Item> items = inbox.Take();
  ASSERT_LT(items.size(), 40);
  std::vector<int32_t> taken[2];
  for (const auto& [choice, attempt, event] : items) {
    EXPECT_EQ(event.scores.size(), event.tokens.size());
    taken[choice].insert(taken[choice].end(), event.tokens.begin(), event.tokens.end());
  }
  EXPECT_TRUE(taken[0] == sent[0] && taken[1] == sent[1]);
  EXPECT_EQ(items.rbegin()[2].event.finish_reason, FinishReason::kLength);
  EXPECT_THAT(items.back().event.tokens, IsEmpty());
  EXPECT_TRUE(inbox.Put({}));
}

TEST(StatusLinesTest, ReportALongPrefillAndThroughputButNotIdleness) {
  const EngineInfo info = {.num_pages = 200};
  const StatusLines::Clock::time_point start;
  StatusLines lines(info, {}, start);
  EXPECT_THAT(lines.Update({}, start + 100s), IsEmpty());
  EngineStats stats = {.num_running = 1, .pending_prompt_tokens = 6000, .steps = 2};
  stats.prefill_tokens = 2000;
  EXPECT_THAT(lines.Update(stats, start + 101s), IsEmpty());
  EXPECT_THAT(lines.Update(stats, start + 105s),
              ElementsAre("prefill tokens_left=6000 tokens_per_s=400.0 seconds_left=15"));
  stats = {.used_pages = 50,
           .steps = 9,
           .prompt_tokens = 10000,
           .cached_tokens = 2000,
           .generated_tokens = 55,
           .prefill_tokens = 8000};
  stats.experts = {.device_hits = 6, .host_hits = 3, .disk_hits = 1};
  EXPECT_THAT(lines.Update(stats, start + 110s),
              ElementsAre("throughput prefill_tokens_per_s=800.0 decode_tokens_per_s=5.5 running=0 "
                          "waiting=0 cache_used=25.0% cache_hits=20.0% experts_on_device=60.0% "
                          "in_ram=30.0% on_disk=10.0%"));
  EXPECT_THAT(lines.Update(stats, start + 200s), IsEmpty());
}

TEST(MetricsTest, ShowTimesExpertsKeysAndWhatIsSimulated) {
  TrafficMetrics traffic({"a\"b", "idle"});
  traffic.Count({"/completions", "a\"b", 200}, {.prompt = 7, .cached = 2, .generated = 3});
  const std::string page = RenderMetrics("m", {.num_pages = 1, .simulations = {"replayed routing"}},
                                         {.prefill_seconds = 1.5,
                                          .decode_seconds = 2.5,
                                          .experts = {.disk_hits = 4, .bytes_to_host = 5}},
                                         {}, traffic);
  for (
      const char* line :
      {R"(hadal_prefill_seconds_total{model_name="m"} 1.5)",
       R"(hadal_decode_seconds_total{model_name="m"} 2.5)",
       R"(hadal_expert_hits_total{model_name="m",tier="disk"} 4)",
       R"(hadal_expert_moved_bytes_total{model_name="m",direction="to_host"} 5)",
       R"(hadal_simulated{model_name="m",what="replayed routing"} 1)",
       R"(hadal_http_requests_total{model_name="m",route="/completions",status="200",key="a\"b"} 1)",
       R"(hadal_key_tokens_total{model_name="m",key="a\"b",kind="generated"} 3)",
       R"(hadal_key_tokens_total{model_name="m",key="idle",kind="prompt"} 0)"}) {
    EXPECT_THAT(page, HasSubstr(std::string(line) + "\n"));
  }
}

}  // namespace
}  // namespace hadal
