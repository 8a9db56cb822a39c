// The whole server, on the toy model, through a socket.
#include "server/server.h"

#include <gtest/gtest.h>

#include <future>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "server/testing/client.h"
#include "server/testing/toy.h"

namespace hadal {
namespace {

using namespace std::chrono_literals;

constexpr const char* kChat = "/v1/chat/completions";
constexpr const char* kCompletions = "/v1/completions";
constexpr const char* kAnswer = "The capital of Peru is Lima.";
constexpr const char* kLongStream =
    R"({"prompt": [5], "max_tokens": 2000, "ignore_eos": true, "stream": true})";

// A greedy request for kAnswer. `fields` are further members, each followed by a comma.
std::string Question(std::string_view fields = "") {
  return fmt::format(
      R"({{"temperature": 0, {} "messages": [{{"role": "user", "content": "{}"}}]}})", fields,
      "What is the capital of Peru?");
}

testing::AssertionResult Contains(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in: " << text.substr(0, 2000);
}

class RunningServer {
 public:
  explicit RunningServer(ServedModel& model = Toy(), const ServerOptions& options = {})
      : server_(http_, model, options) {
    run_ = std::async(std::launch::async, [this] { server_.Run(); });
  }

  ~RunningServer() {
    server_.Drain();
    server_.Drain();
  }

  int port() const { return http_.port(); }
  void Drain() { server_.Drain(); }
  void Join() { run_.get(); }

  ClientResponse Fetch(std::string_view path, std::string_view body = "",
                       std::string_view headers = "") const {
    TestClient client(port());
    client.Send(body.empty() ? "GET" : "POST", path, body, headers);
    return client.Receive();
  }

  Json Call(std::string_view path, std::string_view body = "") const {
    const ClientResponse response = Fetch(path, body);
    EXPECT_EQ(response.status, 200) << response.body;
    return ParseForTest(response.body);
  }

  // Returns once the stream has begun.
  std::unique_ptr<TestClient> OpenStream(std::string_view path, std::string_view body) const {
    auto client = std::make_unique<TestClient>(port());
    client->Send("POST", path, body);
    EXPECT_TRUE(client->Await("text/event-stream"));
    return client;
  }

 private:
  HttpServer http_{"127.0.0.1", 0, {}};
  Server server_;
  std::future<void> run_;
};

// Holds the engine's thread in the middle of a request for as long as it lives.
class StuckEngine {
 public:
  explicit StuckEngine(Engine& engine) {
    const auto entered = std::make_shared<std::promise<void>>();
    std::future<void> is_stuck = entered->get_future();
    engine.Submit({.prompt = {5}, .max_tokens = 16, .ignore_eos = true},
                  [entered, released = release_.get_future().share(),
                   first = true](const RequestEvent&) mutable {
                    if (std::exchange(first, false)) entered->set_value();
                    released.wait();
                  });
    is_stuck.wait();
  }
  ~StuckEngine() { release_.set_value(); }

 private:
  std::promise<void> release_;
};

TEST(ChatTest, AnswersWithUsageAndNoReasoning) {
  Json reply = RunningServer().Call(kChat, Question());
  EXPECT_EQ(reply["choices"][0]["message"]["content"], kAnswer);
  EXPECT_TRUE(reply["choices"][0]["message"]["reasoning_content"].is_null());
  EXPECT_EQ(reply["choices"][0]["finish_reason"], "stop");
  Json& usage = reply["usage"];
  EXPECT_EQ(
      usage["prompt_cache_hit_tokens"].get<int>() + usage["prompt_cache_miss_tokens"].get<int>(),
      usage["prompt_tokens"].get<int>());
}

TEST(ChatTest, StreamsWholeCharactersForEachOfSeveralChoices) {
  std::vector<Json> events = ParseEvents(RunningServer()
                                             .Fetch(kChat, R"({
      "messages": [{"role": "user", "content": "你好"}], "temperature": 0, "n": 2,
      "stream": true, "stream_options": {"include_usage": true}})")
                                             .body);
  ASSERT_EQ(events.back(), "[DONE]");
  events.pop_back();
  EXPECT_TRUE(events.back()["choices"].empty());
  EXPECT_GT(events.back()["usage"]["completion_tokens"], 0);
  std::string texts[2];
  for (Json& event : events) {
    for (Json& choice : event["choices"]) {
      texts[choice["index"].get<int>()] += choice["delta"].value("content", "");
    }
  }
  EXPECT_EQ(texts[0], "你好！很高兴见到你 🦩");
  EXPECT_EQ(texts[1], texts[0]);
}

TEST(ChatTest, ThinksHoweverItIsAskedAndStopsOnlyInTheAnswer) {
  const RunningServer server;
  for (const char* fields :
       {R"("thinking": {"type": "Enabled"},)", R"("reasoning_effort": "low",)",
        R"("reasoning_effort": 40,)", R"("chat_template_kwargs": {"enable_thinking": true},)",
        R"("model": "deepseek-reasoner",)"}) {
    Json reply = server.Call(kChat, Question(std::string(fields) + R"("stop": ["user", " is"],)"));
    Json& message = reply["choices"][0]["message"];
    EXPECT_EQ(message["reasoning_content"], "The user asks a simple thing. I will answer it.");
    EXPECT_EQ(message["content"], "The capital of Peru") << fields;
  }
}

TEST(ChatTest, AThinkingBudgetClosesTheReasoning) {
  Json reply = RunningServer().Call(
      kChat,
      Question(R"("reasoning_effort": "low", "thinking_token_budget": 3, "max_tokens": 20,)"));
  EXPECT_EQ(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 4);
  EXPECT_NE(reply["choices"][0]["message"]["content"], "");
}

TEST(ChatTest, ContinuesAPrefixOnDeepSeeksPath) {
  Json reply = RunningServer().Call("/beta/chat/completions", R"({"temperature": 0, "messages": [
      {"role": "user", "content": "What is the capital of Peru?"},
      {"role": "assistant", "content": "The capital of", "prefix": true}]})");
  EXPECT_EQ(reply["choices"][0]["message"]["content"], " Peru is Lima.");
}

TEST(ChatTest, OrdinaryVariationsGiveTheSamePrompt) {
  const RunningServer server;
  EXPECT_EQ(server.Call("/tokenize",
                        "\xEF\xBB\xBF{\r\n"
                        R"("tools": null, "new_field": [1],
                "messages": [{"role": "Developer", "content": "a\ud83d"},
                             {"role": "USER", "content": [{"type": "text", "text": "b"}]}]})"),
            server.Call("/tokenize", R"({"messages": [{"role": "system", "content": "a\ufffd"},
                                                      {"role": "user", "content": "b"}]})"));
}

TEST(CompletionsTest, EchoScoresEveryPromptOfABatch) {
  Json reply = RunningServer().Call(kCompletions, R"({"prompt": [[0, 300, 301], [0, 400]],
      "echo": true, "logprobs": 2, "max_tokens": 1, "temperature": 0, "return_token_ids": true})");
  ASSERT_EQ(reply["choices"].size(), 2);
  EXPECT_EQ(reply["usage"]["prompt_tokens"], 5);
  EXPECT_EQ(reply["choices"][1]["token_ids"].size(), 1);
  Json& logprobs = reply["choices"][0]["logprobs"];
  ASSERT_EQ(logprobs["token_logprobs"].size(), 4);
  EXPECT_TRUE(logprobs["token_logprobs"][0].is_null());
  EXPECT_LT(logprobs["token_logprobs"][1], 0);
  EXPECT_EQ(logprobs["top_logprobs"][3].size(), 2);
  EXPECT_EQ(logprobs["top_logprobs"][3].front(), logprobs["token_logprobs"][3]);
}

TEST(CompletionsTest, BiasSteersAndSeedsRepeatButDifferBetweenSamples) {
  const RunningServer server;
  Json biased = server.Call(kCompletions, R"({"prompt": "a", "logit_bias": {"77": 100},
      "max_tokens": 2.0, "return_token_ids": true})");
  EXPECT_EQ(Dump(biased["choices"][0]["token_ids"]), "[77,77]");
  EXPECT_EQ(biased["choices"][0]["finish_reason"], "length");
  const char* seeded = R"({"prompt": "a", "seed": -7, "n": 2, "temperature": 50, "max_tokens": 4})";
  Json choices = server.Call(kCompletions, seeded)["choices"];
  EXPECT_NE(choices[0]["text"], choices[1]["text"]);
  EXPECT_EQ(server.Call(kCompletions, seeded)["choices"], choices);
}

TEST(CompletionsTest, ALoopEndsTheReplyIfAskedTo) {
  Json reply = RunningServer().Call(kCompletions, R"({"prompt": "a", "logit_bias": {"77": 100},
      "repetition_detection": {"min_pattern_size": 2, "max_pattern_size": 8, "min_count": 3}})");
  EXPECT_EQ(reply["choices"][0]["finish_reason"], "repetition");
  EXPECT_EQ(reply["usage"]["completion_tokens"], 6);
}

TEST(CompletionsTest, ARepeatedPromptIsCachedUntilAFlush) {
  const RunningServer server;
  const std::string body = Dump({{"prompt", std::vector(300, 9)}, {"max_tokens", 1}});
  const auto cached = [&] {
    return server.Call(kCompletions, body)["usage"]["prompt_tokens_details"]["cached_tokens"]
        .get<int>();
  };
  cached();
  EXPECT_GE(cached(), 300 - 128);
  server.Call("/flush_cache");
  EXPECT_EQ(cached(), 0);
}

TEST(CompletionsTest, WithoutATokenizerItServesTokenIds) {
  const TempFolder folder;
  ServedModelOptions options = ToyOptions();
  std::filesystem::copy(options.engine.model_path / "config.json", folder.path());
  options.engine.model_path = folder.path();
  options.engine.load_format = LoadFormat::kDummy;
  ServedModel model(options);
  const RunningServer server(model);
  Json reply = server.Call(kCompletions, R"({"prompt": [1, 2], "ignore_eos": true})");
  EXPECT_EQ(reply["choices"][0]["token_ids"].size(), 16);
  EXPECT_TRUE(Contains(server.Fetch(kChat, Question()).body, "no tokenizer.json"));
}

TEST(OtherProtocolsTest, GiveTheSameAnswer) {
  const RunningServer server;
  Json message =
      server.Call("/anthropic/v1/messages?beta=true", Question(R"("max_tokens": 256000,)"));
  EXPECT_EQ(message["content"][0]["text"], kAnswer);
  EXPECT_EQ(message["stop_reason"], "end_turn");

  Json response = server.Call("/v1/responses",
                              R"({"input": "What is the capital of Peru?", "temperature": 0})");
  EXPECT_EQ(response["output"][0]["content"][0]["text"], kAnswer);

  Json tokens = server.Call("/tokenize", Question())["tokens"];
  EXPECT_EQ(server.Call("/v1/messages/count_tokens", Question())["input_tokens"], tokens.size());
  EXPECT_TRUE(Contains(server.Call("/detokenize", Dump({{"tokens", tokens}}))["prompt"], "Peru?"));

  Json body = ParseForTest(R"({"sampling_params": {"temperature": 0}, "stream": true,
                               "return_logprob": true, "logprob_start_len": 0, "lora_path": null})");
  body["input_ids"] = tokens;
  Json last = ParseEvents(server.Fetch("/generate", Dump(body)).body).rbegin()[1];
  EXPECT_EQ(last["text"], kAnswer);
  EXPECT_EQ(last["meta_info"]["finish_reason"]["type"], "stop");
  EXPECT_EQ(last["meta_info"]["input_token_logprobs"].size(), tokens.size());
}

TEST(BadRequestTest, GetsAnErrorThatNamesTheCause) {
  const RunningServer server;
  const struct {
    const char* path;
    std::string body;
    int status;
    const char* cause;
  } cases[] = {
      {"/v1/nothing", "{}", 404, "no route"},
      {kChat, "", 405, "takes POST"},
      {kChat, "{\"messages\": ", 400, "not valid JSON"},
      {kChat, "{\"a\": \"\xFF\"}", 400, "UTF-8"},
      {kChat, "[]", 400, "expected an object"},
      {kChat, std::string(200, '['), 400, "nests deeper than 128"},
      {kChat, R"({"messages": []})", 400, "at least one message"},
      {kChat, R"({"messages": [{"role": "robot"}]})", 400, "messages[0].role"},
      {kChat, Question(R"("top_p": "high",)"), 400, "top_p: expected a number"},
      {kChat, Question(R"("n": 0,)"), 400, "n: expected an integer"},
      {kChat, Question(R"("max_tokens": 1e30,)"), 400, "max_tokens"},
      {kChat, Question(R"("logit_bias": {"word": 1},)"), 400, "token ids"},
      {kChat, Question(R"("reasoning_effort": "lots",)"), 400, "reasoning_effort"},
      {kChat, Question(R"("reasoning_effort": 101,)"), 400, "reasoning_effort"},
      {kChat, Question(R"("tool_choice": "required",)"), 400, "no tools"},
      {kChat, Question(R"("tools": [{"function": {"name": "a b"}}],)"), 400, "function.name"},
      {kChat, Question(R"("response_format": {"type": "json_schema"},)"), 400, "format.schema"},
      {kChat, Question(R"("guided_regex": "(a",)"), 400, "pattern is refused"},
      {kChat, Question(R"("stream": true, "max_tokens": 2048,)"), 400,
       "This model's maximum context length is 2048 tokens."},
      {kCompletions, R"({"prompt": []})", 400, "no tokens"},
      {kCompletions, R"({"prompt": [[1], [999999]]})", 400, "999999"},
      {kCompletions, R"({"prompt": [1, -1]})", 400, "prompt[1]"},
      {"/generate", R"({"text": "a", "sampling_params": {"regex": 1}})", 400, "regex"},
      {"/v1/responses", R"({"input": "a", "previous_response_id": "x"})", 400, "not found"},
      {"/v1/messages", "{}", 400, "messages"},
  };
  for (const auto& [path, body, status, cause] : cases) {
    const ClientResponse response = server.Fetch(path, body);
    EXPECT_EQ(response.status, status) << body;
    EXPECT_TRUE(Contains(ParseForTest(response.body)["error"].value("message", ""), cause));
  }
  EXPECT_EQ(server.Call(kChat, Question())["choices"][0]["message"]["content"], kAnswer);
}

TEST(OperationTest, TheKeyGuardsAllButProbes) {
  const RunningServer server(Toy(), {.dispatcher = {.api_keys = {"secret"}}});
  for (const char* wrong : {"", "x-api-key: secre\r\n", "Authorization: Bearer secretsecret\r\n"}) {
    EXPECT_EQ(server.Fetch("/v1/models", "", wrong).status, 401);
  }
  EXPECT_EQ(server.Fetch("/flush_cache").status, 401);
  EXPECT_EQ(server.Fetch("/models", "", "authorization: bearer secret\r\n").status, 200);
  EXPECT_EQ(server.Fetch("/v1/models/", "", "X-Api-Key: secret\r\n").status, 200);
  EXPECT_EQ(server.Fetch("/health").status, 200);
  EXPECT_EQ(server.Fetch("/metrics").status, 200);
}

TEST(OperationTest, OnlyListedPagesMayCall) {
  const CorsPolicy cors(R"(["HTTPS://App.example:443/", "http://[::1]:3000"])");
  const RunningServer server(Toy(), {.dispatcher = {.api_keys = {"secret"}, .cors = cors}});
  TestClient client(server.port());
  const auto ask = [&](const char* method, const std::string& origin) {
    client.Send(method, kChat, "",
                "Origin: " + origin + "\r\nAccess-Control-Request-Headers: authorization\r\n");
    return client.Receive();
  };
  const ClientResponse preflight = ask("OPTIONS", "https://app.example");
  EXPECT_EQ(preflight.status, 200);
  EXPECT_TRUE(Contains(preflight.head, "Allow-Origin: https://app.example\r\n"));
  EXPECT_TRUE(Contains(preflight.head, "Allow-Headers: authorization\r\n"));
  // The page can read an error, and still needs the key.
  const ClientResponse keyless = ask("POST", "http://[::1]:3000");
  EXPECT_EQ(keyless.status, 401);
  EXPECT_TRUE(Contains(keyless.head, "Allow-Origin: http://[::1]:3000\r\n"));
  const ClientResponse stranger = ask("OPTIONS", "https://app.example.test");
  EXPECT_EQ(stranger.status, 403);
  EXPECT_FALSE(Contains(stranger.head, "Access-Control"));
  EXPECT_TRUE(FailsWith("expected * or an origin", [] { return CorsPolicy("localhost:3000"); }));
}

TEST(OperationTest, AnAbortEndsTheRequestThatItNames) {
  const RunningServer server;
  std::optional<StuckEngine> stuck(Toy().engine());
  const auto named = server.OpenStream(kChat, Question(R"("stream": true, "n": 2, "rid": "a",)"));
  const auto other = server.OpenStream(kChat, Question(R"("stream": true, "rid": "ab",)"));
  server.Call("/abort_request", R"({"rid": "a"})");
  EXPECT_TRUE(Contains(named->Receive().body, R"("finish_reason":"abort")"));
  stuck.reset();
  EXPECT_TRUE(Contains(other->Receive().body, R"("finish_reason":"stop")"));
  EXPECT_EQ(server.Fetch("/abort_request", "{}").status, 400);
}

TEST(OperationTest, AnAbortOfAllEndsEveryProtocol) {
  const RunningServer server;
  const StuckEngine stuck(Toy().engine());
  const char* body = R"({"stream": true, "prompt": "a b", "text": "a b", "input": "a b",
      "messages": [{"role": "user", "content": "a b"}]})";
  std::vector<std::unique_ptr<TestClient>> clients;
  for (const char* path : {kChat, kCompletions, "/v1/messages", "/generate"}) {
    clients.push_back(server.OpenStream(path, body));
  }
  clients.push_back(server.OpenStream("/v1/responses", R"({"stream": true, "input": "a"})"));
  clients.push_back(server.OpenStream(
      kCompletions, R"({"stream": true, "prompt": "a b c", "echo": true, "logprobs": 1})"));
  server.Call("/abort_request", R"({"abort_all": true})");
  for (const auto& client : clients) EXPECT_TRUE(Contains(client->Receive().body, R"("abort")"));
}

TEST(OperationTest, TheChatPageIsWholeAndNeedsNoKey) {
  const RunningServer server(Toy(), {.dispatcher = {.api_keys = {"secret"}}});
  const ClientResponse page = server.Fetch("/");
  EXPECT_TRUE(Contains(page.head, "text/html"));
  EXPECT_TRUE(Contains(page.head, "default-src 'none'"));
  EXPECT_TRUE(Contains(page.body, "color-scheme"));
  EXPECT_TRUE(Contains(page.body, R"(.split("\n"))"));
}

TEST(OperationTest, ADisconnectCancelsTheRequestAndFreesItsPages) {
  const RunningServer server;
  const Engine& engine = Toy().engine();
  const int64_t before = engine.Stats().generated_tokens;
  ASSERT_TRUE(server.OpenStream(kCompletions, kLongStream)->Await("data: "));
  while (engine.Stats().num_running > 0) std::this_thread::sleep_for(5ms);
  EXPECT_LT(engine.Stats().generated_tokens - before, 2000);
  EXPECT_EQ(engine.Stats().used_pages, 0);
  EXPECT_TRUE(
      Contains(server.Fetch("/metrics").body,
               "vllm:request_success_total{model_name=\"toy\",finished_reason=\"abort\"} 1"));
}

TEST(OperationTest, AFullQueueAnswers429AndMetricsEscapeTheName) {
  ServedModelOptions options = ToyOptions();
  options.name = "a\"b\n";
  options.engine.max_running_requests = 1;
  options.engine.max_queued_requests = 1;
  ServedModel model(options);
  const RunningServer server(model);
  const StuckEngine stuck(model.engine());
  const ClientResponse refused = server.Fetch(kChat, Question(R"("n": 3,)"));
  EXPECT_EQ(refused.status, 429);
  EXPECT_TRUE(Contains(refused.head, "Retry-After"));
  EXPECT_TRUE(Contains(server.Fetch("/metrics").body, R"({model_name="a\"b\n"} )"));
}

TEST(OperationTest, ADrainFinishesOpenStreams) {
  RunningServer server(Toy(), {.drain_timeout = 600s});
  std::optional<StuckEngine> stuck(Toy().engine());
  const auto client = server.OpenStream(kChat, Question(R"("stream": true,)"));
  server.Drain();
  stuck.reset();
  EXPECT_TRUE(Contains(client->Receive().body, R"("finish_reason":"stop")"));
}

TEST(OperationTest, StreamsThatOutlastADrainEndWithAnError) {
  RunningServer server(Toy(), {.drain_timeout = 0ms});
  const StuckEngine stuck(Toy().engine());
  const auto client = server.OpenStream("/v1/messages", Question(R"("stream": true,)"));
  server.Drain();
  const std::string events = client->Receive().body;
  EXPECT_TRUE(Contains(events, "event: error"));
  EXPECT_TRUE(Contains(events, "the server is shutting down"));
}

TEST(OperationTest, HealthFollowsProgress) {
  const RunningServer server(Toy(), {.dispatcher = {.longest_healthy_stall = 0ms}});
  const auto await = [&](int status) {
    while (server.Fetch("/health").status != status) std::this_thread::sleep_for(5ms);
  };
  std::optional<StuckEngine> stuck(Toy().engine());
  await(503);
  EXPECT_TRUE(Contains(server.Fetch("/health").body, "stalled"));
  stuck.reset();
  await(200);
}

TEST(OperationTest, AStuckEngineEndsOpenStreamsAndTheServer) {
  const StuckEngine stuck(Toy().engine());
  RunningServer server(Toy(), {.watchdog_timeout = 2s});
  EXPECT_TRUE(Contains(server.OpenStream(kCompletions, kLongStream)->Receive().body,
                       "has not finished a step"));
  EXPECT_TRUE(FailsWith("--watchdog-timeout", [&] { server.Join(); }));
}

}  // namespace
}  // namespace hadal
