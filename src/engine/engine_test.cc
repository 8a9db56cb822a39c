#include "engine/engine.h"

#include <gtest/gtest.h>

#include <cmath>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/testing/errors.h"
#include "engine/testing/tiny_model.h"
#include "engine/testing/workload.h"

namespace hadal {
namespace {

struct Reply {
  RequestId id{};
  std::future<RequestEvent> outcome;  // The last event, with all the tokens.
};

Reply Submit(Engine& engine, Request request) {
  auto promise = std::make_shared<std::promise<RequestEvent>>();
  Reply reply{.outcome = promise->get_future()};
  request.ignore_eos = true;
  reply.id = engine.Submit(std::move(request),
                           [promise, tokens = std::vector<int32_t>()](RequestEvent event) mutable {
                             event.tokens = tokens = Concatenate(tokens, event.tokens);
                             if (event.finish_reason) promise->set_value(std::move(event));
                           });
  return reply;
}

TEST(Engine, ServesSeveralThreadsAndCountsWhatItDid) {
  const TinyModel model("deepseek_v3");
  Engine engine(model.options());
  const Request request{.prompt = {5, 6, 7}, .sampling = {.seed = 3}, .max_tokens = 10};
  const RequestEvent first = Submit(engine, request).outcome.get();
  EXPECT_EQ(first.tokens.size(), 10);
  EXPECT_EQ(first.finish_reason, FinishReason::kLength);
  {
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread(
          [&] { EXPECT_EQ(Submit(engine, request).outcome.get().tokens, first.tokens); });
    }
  }
  const EngineStats stats = engine.Stats();
  EXPECT_EQ(stats.prompt_tokens, 27);
  EXPECT_EQ(stats.generated_tokens, 90);
  EXPECT_EQ(stats.num_running + stats.num_waiting + stats.used_pages, 0);
  EXPECT_EQ(engine.Health().stalled.count(), 0);
}

TEST(Engine, RefusesBeyondItsQueueAndEndsEveryRequestThatItTook) {
  const TinyModel model("llama", R"({"max_position_embeddings": 1000000})");
  EngineOptions options = model.options();
  options.max_running_requests = 1;
  options.max_queued_requests = 1;
  auto engine = std::make_unique<Engine>(options);
  const Request endless{.prompt = {5}};
  Reply running = Submit(*engine, endless);
  Reply queued = Submit(*engine, endless);
  EXPECT_TRUE(FailsWith("busy", [&] { Submit(*engine, endless); }, ErrorCode::kOverloaded));

  engine->Cancel(running.id);
  EXPECT_EQ(running.outcome.get().finish_reason, FinishReason::kCancelled);
  engine->Cancel(running.id);
  Reply later = Submit(*engine, endless);
  engine.reset();
  EXPECT_EQ(queued.outcome.get().finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(later.outcome.get().finish_reason, FinishReason::kCancelled);
}

TEST(Engine, FlushingForgetsPrefixes) {
  const TinyModel model("llama");
  Engine engine(model.options());
  const Request request{.prompt = std::vector<int32_t>(200, 7), .max_tokens = 1};
  EXPECT_EQ(Submit(engine, request).outcome.get().cached_tokens, 0);
  EXPECT_EQ(Submit(engine, request).outcome.get().cached_tokens, 128);
  engine.FlushCache();
  EXPECT_EQ(Submit(engine, request).outcome.get().cached_tokens, 0);
}

TEST(Engine, NamesWhatIsWrongWithARequestAndGoesOn) {
  const TinyModel model("llama", R"({"max_position_embeddings": 16})");
  Engine engine(model.options());
  const std::vector<std::pair<Request, std::string>> cases = {
      {{}, "no tokens"},
      {{.prompt = {96}}, "token id 96"},
      {{.prompt = {-1}}, "token id -1"},
      {{.prompt = {2}, .sampling = {.temperature = NAN}}, "temperature"},
      {{.prompt = {2}, .sampling = {.top_p = 0}}, "top_p"},
      {{.prompt = {2}, .sampling = {.repetition_penalty = 0}}, "repetition_penalty"},
      {{.prompt = {2}, .logit_bias = {{96, 1}}}, "logit_bias"},
      {{.prompt = {2}, .logit_bias = {{2, INFINITY}}}, "logit_bias"},
      {{.prompt = {2}, .logit_bias = std::vector<TokenBias>(1025)}, "at most 1024"},
      {{.prompt = {2}, .max_tokens = -1}, "max_tokens"},
      {{.prompt = {2}, .max_tokens = 2, .min_tokens = 3}, "min_tokens"},
      {{.prompt = {2}, .stop_token_ids = {96}}, "stop_token_ids"},
      {{.prompt = {2}, .logprobs = 21}, "logprobs"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(
        FailsWith(bad.second, [&] { Submit(engine, bad.first); }, ErrorCode::kInvalidArgument));
  }
  for (const Request& request :
       {Request{.prompt = {2}, .max_tokens = 16}, Request{.prompt = {2}, .max_tokens = INT32_MAX},
        Request{.prompt = std::vector<int32_t>(16)}}) {
    EXPECT_TRUE(FailsWith(
        "This model's maximum context length is 16 tokens.", [&] { Submit(engine, request); },
        ErrorCode::kContextOverflow));
  }
  EXPECT_EQ(Submit(engine, {.prompt = {2}}).outcome.get().tokens.size(), 15);
}

}  // namespace
}  // namespace hadal
