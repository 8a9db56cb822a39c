#include "engine/engine.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "engine/memory_plan.h"
#include "engine/step_buffers.h"
#include "engine/testing/deferred_backend.h"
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

void ExpectError(const std::function<void()>& action, ErrorCode code, const std::string& words) {
  try {
    action();
    ADD_FAILURE() << "no error; expected " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code) << error.what();
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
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
  ExpectError([&] { Submit(*engine, endless); }, ErrorCode::kOverloaded, "busy");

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
    ExpectError([&] { Submit(engine, bad.first); }, ErrorCode::kInvalidArgument, bad.second);
  }
  for (const Request& request :
       {Request{.prompt = {2}, .max_tokens = 16}, Request{.prompt = {2}, .max_tokens = INT32_MAX},
        Request{.prompt = std::vector<int32_t>(16)}}) {
    ExpectError([&] { Submit(engine, request); }, ErrorCode::kContextOverflow,
                "This model's maximum context length is 16 tokens.");
  }
  EXPECT_EQ(Submit(engine, {.prompt = {2}}).outcome.get().tokens.size(), 15);
}

MemoryPlan Plan(const EngineOptions& options, size_t free_bytes) {
  DeferredCounts counts;
  const std::unique_ptr<Backend> backend = CreateDeferredBackend(counts, free_bytes);
  Model model(*backend, ModelOptionsFor(options, backend->info()));
  return PlanMemory(options, *backend, model);
}

TEST(MemoryPlan, AdvertisesTheLongestContextThatFits) {
  constexpr size_t kFreeBytes = 400 << 20;
  const TinyModel model("deepseek_v32", R"({"max_position_embeddings": 1000000})");
  EngineOptions options = model.options();
  options.host_expert_share = 0;
  const MemoryPlan plan = Plan(options, kFreeBytes);
  EXPECT_LE(plan.TotalBytes(), kFreeBytes * kDefaultMemoryFraction);
  EXPECT_GE(plan.cache.num_pages * kPageTokens, MaxPositions(plan.limits));

  options.context_length = plan.limits.context_length + kPageTokens;
  ExpectError([&] { Plan(options, kFreeBytes); }, ErrorCode::kOutOfMemory, "--context-length");
}

TEST(MemoryPlan, RefusesWeightsThatCannotFitWithoutAllocatingThem) {
  const TinyModel model("llama", R"({"hidden_size": 256, "intermediate_size": 1048576})");
  ExpectError([&] { Plan(model.options(), 1 << 30); }, ErrorCode::kOutOfMemory, "weights 3.0 GiB");
}

TEST(MemoryPlan, MovesOnlyTheExpertsThatDoNotFitToTheHost) {
  constexpr int64_t kGib = int64_t{1} << 30;
  const TinyModel model("deepseek_v2", R"({"hidden_size": 1024, "moe_intermediate_size": 1024,
      "n_routed_experts": 256, "num_hidden_layers": 20})");
  EngineOptions options = model.options();
  options.max_total_tokens = 4096;
  options.backend.planned_gpu_bytes = 1;  // This machine's memory does not count.
  const MemoryPlan roomy = Plan(options, 100 * kGib);
  EXPECT_EQ(roomy.host_weight_bytes, 0);

  const MemoryPlan plan = Plan(options, roomy.weight_bytes / 2);
  EXPECT_EQ(plan.limits.context_length, roomy.limits.context_length);
  EXPECT_NEAR(plan.weight_bytes + plan.host_weight_bytes, roomy.weight_bytes, 1 << 20);
  EXPECT_LE(plan.TotalBytes(), plan.budget_bytes);
  EXPECT_LT(plan.budget_bytes - plan.TotalBytes(), plan.host_weight_bytes / 200);

  options.host_expert_share = 0;
  ExpectError([&] { Plan(options, roomy.weight_bytes / 2); }, ErrorCode::kOutOfMemory, "weights");
  options.host_expert_share = 0.5;
  EXPECT_EQ(Plan(options, 100 * kGib).host_expert_share, 0.5);
}

TEST(MemoryPlan, RefusesExpertsThatTheHostCannotHold) {
  const TinyModel model("deepseek_v2", R"({"hidden_size": 8192, "moe_intermediate_size": 65536,
      "n_routed_experts": 512, "num_hidden_layers": 40})");
  ExpectError([&] { Plan(model.options(), size_t{8} << 40); }, ErrorCode::kOutOfMemory,
              "must go to host memory");
}

TEST(MemoryPlan, KeepsATinyModelsCacheModestUnlessAsked) {
  constexpr size_t kFreeBytes = size_t{80} << 30;
  const TinyModel model("deepseek_v2");
  EngineOptions options = model.options();
  EXPECT_LE(Plan(options, kFreeBytes).page_bytes, 1 << 30);
  options.max_total_tokens = 1000;
  const MemoryPlan plan = Plan(options, kFreeBytes);
  EXPECT_EQ(plan.limits.context_length, 1000);
  EXPECT_EQ(plan.cache.num_pages, 9);
}

TEST(MemoryPlan, NamesTheFlagThatCannotBeHonoured) {
  const TinyModel model("deepseek_v2");
  const auto expect = [&](auto EngineOptions::* field, auto value, ErrorCode code,
                          const std::string& flag) {
    EngineOptions options = model.options();
    options.*field = value;
    ExpectError([&] { Plan(options, 1 << 30); }, code, flag);
  };
  constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;
  expect(&EngineOptions::chunked_prefill_size, 0, kInvalid, "--chunked-prefill-size");
  expect(&EngineOptions::context_length, 4097, kInvalid, "--context-length");
  expect(&EngineOptions::mem_fraction_static, 1.5, kInvalid, "--mem-fraction-static");
  expect(&EngineOptions::speculative_num_steps, 8, kInvalid, "--speculative-num-steps");
  expect(&EngineOptions::speculative_num_steps, 1, ErrorCode::kUnsupported, "no drafter");
}

}  // namespace
}  // namespace hadal
