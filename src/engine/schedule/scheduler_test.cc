#include "engine/schedule/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <random>
#include <vector>

#include "engine/testing/fake_device.h"
#include "engine/testing/workload.h"

namespace hadal {
namespace {

struct RigOptions {
  StepLimits limits{
      .context_length = 2048, .max_sequences = 6, .max_prefill_tokens = 512, .max_decode_rows = 48};
  PageCacheOptions cache{.num_pages = 64};
  std::optional<int> fixed_depth;
  bool overlapped = true;
};

// Like V4 with MTP.
RigOptions WithRingsAndDrafts(RigOptions options = {}) {
  options.limits.max_drafts = kMaxDecodeRows - 1;
  options.cache.num_snapshots = 32;
  options.cache.snapshot_interval = 512;
  options.cache.needs_snapshots = true;
  options.cache.lookahead = 1;
  return options;
}

// Roughly V3's on a GPU.
constexpr StepCost kCost{.dense_bytes = 17,
                         .expert_bytes = 650,
                         .expert_share = 8.0 / 256,
                         .balance_rows = 128,
                         .first_draft = 0.05,
                         .further_draft = 0.07};

struct Rig {
  explicit Rig(const RigOptions& options)
      : device(options.cache),
        cache(options.cache, device),
        scheduler(options.limits, cache, DraftPolicy(kCost, options.fixed_depth)),
        harness(scheduler, [this, options] {
          const Step step = scheduler.Schedule();
          if (!step.empty()) {
            device.Launch(step);
            scheduler.Launched();
            on_step(step);
          }
          if (scheduler.steps_in_flight() > (options.overlapped && !step.empty() ? 1 : 0)) {
            StepOutput output = device.Wait();
            output.seconds = step_seconds;
            scheduler.Complete(output);
          }
        }) {}

  std::vector<int32_t> Tokens(int count) {
    return RandomTokens(random, count, FakeDevice::kVocabSize);
  }

  // Also checks the output.
  RequestEvent Run(const std::vector<int32_t>& prompt, int max_tokens = 4) {
    const Request request{.prompt = prompt, .sampling = {.seed = 1}, .max_tokens = max_tokens};
    RequestEvent outcome = harness.Run(request);
    EXPECT_EQ(outcome.tokens, FakeDevice::GenerateAlone(cache.options(), request));
    return outcome;
  }

  int Add(const std::vector<int32_t>& prompt, int max_tokens) {
    return harness.Add({.prompt = prompt, .sampling = {.seed = 1}, .max_tokens = max_tokens});
  }

  FakeDevice device;
  PageCache cache;
  Scheduler scheduler;
  Harness harness;
  std::function<void(const Step&)> on_step = [](const Step&) {};
  double step_seconds = 0;
  std::mt19937_64 random;
};

RigOptions RandomRigOptions(std::mt19937_64& random) {
  RigOptions options = WithRingsAndDrafts();
  options.limits.context_length = 640;
  options.limits.max_prefill_tokens = std::array{7, 12, 100, 128, 300, 4096}[random() % 6];
  options.cache.num_pages = 6 + static_cast<int>(random() % 8);
  options.cache.num_host_pages = std::array{0, 1, 5, 40}[random() % 4];
  options.cache.snapshot_interval = 256;
  options.cache.needs_snapshots = random() % 2 == 0;
  options.cache.num_snapshots =
      options.cache.needs_snapshots ? 1 + static_cast<int>(random() % 8) : 0;
  options.cache.lookahead = static_cast<int>(random() % 2);
  if (random() % 4 != 0) options.fixed_depth = static_cast<int>(random() % kMaxDecodeRows);
  options.overlapped = random() % 4 != 0;
  return options;
}

void ExpectSameAsAlone(const Rig& rig, int index) {
  const Request& request = rig.harness.requests()[index];
  const RequestEvent& outcome = rig.harness.outcome(index);
  std::vector<int32_t> expected = FakeDevice::GenerateAlone(rig.cache.options(), request);
  ASSERT_TRUE(outcome.finish_reason);
  if (outcome.finish_reason == FinishReason::kCancelled) {
    expected.resize(std::min(expected.size(), outcome.tokens.size()));
  } else if (request.prompt_logprobs) {
    ASSERT_EQ(outcome.prompt_scores.size(), request.prompt.size() - 1);
    for (size_t i = 0; i < outcome.prompt_scores.size(); ++i) {
      ASSERT_EQ(outcome.prompt_scores[i].logprob, i);
    }
  }
  ASSERT_EQ(outcome.tokens, expected) << "request " << index;
}

TEST(Scheduler, RandomLoadGivesEachRequestItsOwnTokensAndLeaksNothing) {
  EngineStats totals;
  int num_restored_pages = 0;
  for (uint64_t seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto options = RandomRigOptions(random);
    Rig rig(options);
    if (seed % 5 == 0) rig.device.host_items = 3;
    rig.on_step = [&](const Step& step) {
      int prefill_tokens = 0;
      for (const PrefillChunk& chunk : step.chunks) prefill_tokens += chunk.num_tokens;
      ASSERT_LE(prefill_tokens, options.limits.max_prefill_tokens);
      ASSERT_LE(step.position_limit, options.limits.context_length + kOvershootTokens);
    };
    RunRandomWorkload(rig.harness, {.seed = seed,
                                    .num_requests = 40,
                                    .vocab_size = FakeDevice::kVocabSize,
                                    .context_length = options.limits.context_length,
                                    .max_new_prompt_tokens = 200,
                                    .max_output_tokens = 300,
                                    .max_steps_apart = 60});
    for (int i = 0; i < 40; ++i) ASSERT_NO_FATAL_FAILURE(ExpectSameAsAlone(rig, i));

    rig.scheduler.FlushCache();
    rig.scheduler.Audit();
    const EngineStats stats = rig.scheduler.Stats();
    ASSERT_EQ(stats.used_pages + stats.cached_pages + stats.host_pages, 0);
    totals.preemptions += stats.preemptions;
    totals.cached_tokens += stats.cached_tokens;
    totals.accepted_tokens += stats.accepted_tokens;
    num_restored_pages += rig.device.num_restored_pages;
  }
  EXPECT_GT(totals.preemptions, 100);
  EXPECT_GT(totals.cached_tokens, 10'000);
  EXPECT_GT(totals.accepted_tokens, 10'000);
  EXPECT_GT(num_restored_pages, 100);
}

TEST(Scheduler, DecodingGoesOnDuringALongPrefill) {
  Rig rig({.limits = {2048, 2, 100, 2}});
  const int chat = rig.Add(rig.Tokens(10), 100);
  const int document = rig.Add(rig.Tokens(1500), 1);
  while (!rig.harness.outcome(document).finish_reason) rig.harness.Advance();
  EXPECT_EQ(rig.harness.outcome(chat).tokens.size(), 16);
}

TEST(Scheduler, TheSmallestCacheServesTheWholeContextWithTheDeepestDrafts) {
  auto options = WithRingsAndDrafts({.cache = {.num_pages = 17}, .fixed_depth = 7});
  Rig rig(options);
  rig.device.acceptance = 1;
  for (int output = 1; output <= 20; ++output) {
    EXPECT_EQ(rig.Run(rig.Tokens(2048 - output), output).finish_reason, FinishReason::kLength);
  }
}

TEST(PrefixCache, ARepeatedPromptRecomputesAtMostAPage) {
  Rig rig(WithRingsAndDrafts());
  for (const int length : {128, 129, 255, 256, 257, 1000}) {
    const std::vector<int32_t> prompt = rig.Tokens(length);
    EXPECT_EQ(rig.Run(prompt, 300).cached_tokens, 0);
    EXPECT_GE(rig.Run(prompt).cached_tokens, length - kPageTokens);
  }
}

TEST(PrefixCache, TheNextTurnBeginsWhereTheReplyEnded) {
  for (const int depth : {0, 5}) {
    Rig rig(WithRingsAndDrafts({.cache = {.num_pages = 128}, .fixed_depth = depth}));
    std::vector<int32_t> history;
    for (int turn = 0; turn < 40; ++turn) {
      const std::vector<int32_t> prompt = Concatenate(history, rig.Tokens(turn % 3));
      const RequestEvent outcome = rig.Run(Concatenate(prompt, {1}), turn + 1);
      EXPECT_GE(outcome.cached_tokens, std::ssize(history) - 1);
      history = Concatenate(Concatenate(prompt, {1}), outcome.tokens);
      for (int other = 0; other < turn % 4; ++other) rig.Run(rig.Tokens(20));
    }
  }
}

TEST(PrefixCache, AFollowUpTurnCostsAboutItsNewTokensAfterManyOthers) {
  Rig rig(WithRingsAndDrafts());
  std::vector<int32_t> history;
  for (int turn = 0; turn < 5; ++turn) {
    const std::vector<int32_t> prompt = Concatenate(history, rig.Tokens(50));
    const RequestEvent outcome = rig.Run(prompt, 330);
    EXPECT_GE(outcome.cached_tokens, std::ssize(history) - kPageTokens);
    history = Concatenate(prompt, outcome.tokens);
    for (int other = 0; other < 5; ++other) rig.Run(rig.Tokens(20));
  }
}

TEST(PrefixCache, APromptsLastPageTakesNoStepOfItsOwn) {
  for (const int length : {129, 200, 383, 384, 512}) {
    Rig rig(WithRingsAndDrafts());
    int chunks = 0;
    rig.on_step = [&](const Step& step) { chunks += static_cast<int>(step.chunks.size()); };
    const std::vector<int32_t> prompt = rig.Tokens(length);
    const std::vector<int32_t> cold = rig.Run(prompt).tokens;
    EXPECT_EQ(chunks, 1) << length;
    const RequestEvent again = rig.Run(prompt);
    EXPECT_EQ(again.cached_tokens, (length - 1) / kPageTokens * kPageTokens);
    EXPECT_EQ(again.tokens, cold);
  }
}

TEST(PrefixCache, AnEditResumesAtTheSnapshotBeforeItAndLeavesACloserOne) {
  Rig rig(WithRingsAndDrafts());
  std::vector<int32_t> prompt = rig.Tokens(1900);
  rig.Run(prompt);
  prompt[1400] ^= 1;
  EXPECT_EQ(rig.Run(prompt).cached_tokens, 1024);
  prompt[1399] ^= 1;
  EXPECT_EQ(rig.Run(prompt).cached_tokens, 1280);
}

TEST(PrefixCache, WithMtpAPageIsReusedOnlyIfTheTokenAfterItMatches) {
  Rig rig({.cache = {.num_pages = 64, .lookahead = 1}});
  std::vector<int32_t> prompt = rig.Tokens(300);
  rig.Run(prompt);
  prompt[256] ^= 1;
  EXPECT_EQ(rig.Run(prompt).cached_tokens, 128);
}

TEST(PrefixCache, ShortRequestsDoNotEvictALongConversationButItAgesOut) {
  for (const auto& [num_short, cached_tokens] : {std::pair(100, 1792), std::pair(1500, 0)}) {
    Rig rig(WithRingsAndDrafts({.cache = {.num_pages = 24}}));
    const std::vector<int32_t> conversation = rig.Tokens(1800);
    rig.Run(conversation);
    for (int i = 0; i < num_short; ++i) rig.Run(rig.Tokens(300), 1);
    EXPECT_EQ(rig.Run(conversation).cached_tokens, cached_tokens);
  }
}

TEST(PrefixCache, ACancelledPrefillKeepsWhatItFinished) {
  auto options = WithRingsAndDrafts();
  options.limits.max_prefill_tokens = 256;
  Rig rig(options);
  const std::vector<int32_t> prompt = rig.Tokens(2000);
  const int index = rig.Add(prompt, 1);
  for (int step = 0; step < 3; ++step) rig.harness.Advance();
  rig.harness.Cancel(index);
  EXPECT_EQ(rig.harness.outcome(index).finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(rig.Run(prompt).cached_tokens, 768);
  EXPECT_EQ(rig.device.num_prefilled_tokens, 2000);
}

TEST(PrefixCache, EvictedPagesComeBackFromTheHost) {
  Rig rig(WithRingsAndDrafts({.cache = {.num_pages = 17, .num_host_pages = 32}}));
  const std::vector<int32_t> first = rig.Tokens(1800);
  rig.Run(first);
  rig.Run(rig.Tokens(1900));
  EXPECT_EQ(rig.Run(first).cached_tokens, 1792);
  EXPECT_GE(rig.device.num_restored_pages, 12);
}

TEST(PrefixCache, KeepsNothingWhenTurnedOff) {
  Rig rig({.cache = {.num_pages = 64, .reuse_prefixes = false}});
  const std::vector<int32_t> prompt = rig.Tokens(500);
  rig.Run(prompt);
  EXPECT_EQ(rig.scheduler.Stats().cached_pages, 0);
  EXPECT_EQ(rig.Run(prompt).cached_tokens, 0);
}

// The number of steps until the request has ended, at most `most`.
int StepsUntilItEnds(
    Rig& rig, int index, int most, const std::function<void()>& before_step = [] {}) {
  int steps = 0;
  for (; steps < most && !rig.harness.outcome(index).finish_reason; ++steps) {
    before_step();
    rig.harness.Advance();
  }
  return steps;
}

TEST(Fairness, AShortPromptPassesALongOneAndGetsAStepToItself) {
  Rig rig({.limits = {2048, 4, 200, 4}, .overlapped = false});
  const int document = rig.Add(rig.Tokens(2000), 1);
  rig.harness.Advance();
  const int question = rig.Add(rig.Tokens(20), 1);
  rig.on_step = [](const Step& step) { EXPECT_EQ(step.chunks.size(), 1); };
  EXPECT_EQ(StepsUntilItEnds(rig, question, 100), 1);
  EXPECT_EQ(StepsUntilItEnds(rig, document, 100), 9);
}

TEST(Fairness, OnlyAPromptThatIsAloneGetsTheLargestChunks) {
  RigOptions options = {.limits = {2048, 4, 800, 4}, .overlapped = false};
  options.limits.most_beside_others = 200;
  Rig rig(options);
  EXPECT_EQ(StepsUntilItEnds(rig, rig.Add(rig.Tokens(1600), 1), 100), 2);
  rig.Add(rig.Tokens(20), 100);
  rig.harness.Advance();
  EXPECT_EQ(StepsUntilItEnds(rig, rig.Add(rig.Tokens(1600), 1), 100), 8);
}

TEST(Fairness, NoStreamOfShortOrUrgentPromptsStarvesALongOne) {
  for (const auto& [priority, most_steps] : {std::pair(0, 16), {-1, 170}}) {
    Rig rig({.limits = {2048, 3, 200, 3}, .overlapped = false});
    const int document = rig.Add(rig.Tokens(1000), 1);
    const auto add_more = [&, urgency = priority] {
      for (int i = 0; i < 5; ++i) {
        rig.harness.Add({.prompt = rig.Tokens(10),
                         .sampling = {.seed = 1},
                         .max_tokens = 1,
                         .priority = urgency});
      }
    };
    EXPECT_LT(StepsUntilItEnds(rig, document, 1000, add_more), most_steps);
  }
}

TEST(Fairness, PriorityOutranksArrivalAndLength) {
  Rig rig({.limits = {2048, 1, 512, 1}, .overlapped = false});
  for (const auto& [length, priority] : {std::pair(10, 5), {20, 0}, {400, -3}}) {
    rig.harness.Add({.prompt = rig.Tokens(length),
                     .sampling = {.seed = 1},
                     .max_tokens = 3,
                     .priority = priority});
  }
  for (const int index : {2, 1, 0}) EXPECT_EQ(StepsUntilItEnds(rig, index, 100), 3);
}

TEST(Fairness, TheLowestPriorityGivesWayWhenPagesRunOut) {
  Rig rig({.limits = {1024, 2, 512, 2}, .cache = {.num_pages = 9}, .overlapped = false});
  for (const int priority : {1, 0}) {
    rig.harness.Add({.prompt = rig.Tokens(100),
                     .sampling = {.seed = 1},
                     .max_tokens = 800,
                     .priority = priority});
    rig.harness.Advance();
  }
  EXPECT_EQ(StepsUntilItEnds(rig, 1, 5000), 799);
  EXPECT_GT(rig.scheduler.Stats().preemptions, 0);
}

TEST(Fairness, ARequestWithManyChoicesMakesRoomForAnother) {
  // Slots run out in the first, and pages in the second.
  for (const auto& [num_slots, num_pages] : {std::pair(4, 64), {16, 12}}) {
    Rig rig({.limits = {1024, num_slots, 512, num_slots}, .cache = {.num_pages = num_pages}});
    for (uint64_t i = 0; i < 30; ++i) {
      rig.harness.Add(
          {.prompt = rig.Tokens(10), .sampling = {.seed = i}, .max_tokens = 300, .origin = 1});
    }
    for (int step = 0; step < 150; ++step) rig.harness.Advance();
    EXPECT_LT(StepsUntilItEnds(rig, rig.Add(rig.Tokens(400), 200), 1000), 220);
    rig.harness.Drain();
    for (int i = 0; i <= 30; ++i) ExpectSameAsAlone(rig, i);
  }
}

TEST(Fairness, TwoRequestsWithManyChoicesSettleOnEqualShares) {
  Rig rig({.limits = {1024, 6, 512, 6}});
  for (const uint64_t origin : {1, 2}) {
    for (uint64_t i = 0; i < 10; ++i) {
      rig.harness.Add(
          {.prompt = rig.Tokens(10), .sampling = {.seed = i}, .max_tokens = 300, .origin = origin});
    }
    for (int step = 0; step < 50; ++step) rig.harness.Advance();
  }
  EXPECT_EQ(rig.scheduler.Stats().preemptions, 3);
  EXPECT_GT(rig.harness.outcome(12).tokens.size(), 40);
}

TEST(Fairness, ReadersGetSeveralTokensBetweenSlowChunks) {
  Rig rig({.limits = {2048, 2, 400, 2}, .overlapped = false});
  const int reader = rig.Add(rig.Tokens(10), 1000);
  rig.harness.Advance();
  rig.on_step = [&](const Step& step) { rig.step_seconds = step.chunks.empty() ? 0.03 : 1; };
  const int steps = StepsUntilItEnds(rig, rig.Add(rig.Tokens(2000), 1), 1000);
  EXPECT_EQ(steps, 5 + 4 * 4);  // A tenth of each chunk's time, after all but the last.
  EXPECT_EQ(rig.harness.outcome(reader).tokens.size(), 1 + steps);
}

}  // namespace
}  // namespace hadal
