// Whole engines whose experts are in a store.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <string>

#include "base/file.h"
#include "base/testing/errors.h"
#include "engine/driver.h"
#include "engine/testing/equivalence.h"
#include "engine/testing/random_checkpoint.h"
#include "engine/testing/tiny_model.h"
#include "engine/validate.h"

namespace hadal {
namespace {

using testing::HasSubstr;

EngineOptions WithExpertsOnDisk(const TinyModel& model) {
  EngineOptions options = model.options();
  WriteRandomCheckpoint(options.model_path);
  options.load_format = LoadFormat::kSafetensors;
  options.context_length = 320;
  options.disk_expert_share = 0.6;
  options.cache_folder = options.model_path / "cache";
  return options;
}

Request RequestFor(const Driver& driver, int length, uint64_t seed, int max_tokens = 12) {
  std::mt19937_64 random(seed);
  return ValidateRequest({.prompt = RandomTokens(random, length, 96),
                          .sampling = {.seed = seed},
                          .max_tokens = max_tokens,
                          .ignore_eos = true,
                          .logprobs = 1},
                         driver.info());
}

TEST(StoredExperts, GiveTheScoresOfExpertsInMemoryAlsoOnRanks) {
  for (const auto& [name, parallel] :
       {std::pair("deepseek_v3", ParallelOptions()),
        {"dspark", {.tp_size = 2}},
        {"deepseek_v41", {.tp_size = 2}},
        {"deepseek_v4", {.tp_size = 2, .dp_size = 2, .ep_size = 2}}}) {
    SCOPED_TRACE(name);
    const TinyModel model(name);
    EngineOptions options = WithExpertsOnDisk(model);
    options.parallel = parallel;
    Driver driver(options);
    Harness harness(driver);
    for (const int length : {140, 3, 20}) harness.Add(RequestFor(driver, length, length));
    harness.Drain();
    harness.Run(harness.requests().front());
    EXPECT_EQ(harness.outcome(3).cached_tokens, kPageTokens);
    ExpectSameAsAlone(harness, options);
    const ExpertStats stats = driver.Stats().experts;
    EXPECT_GT(stats.host_hits, 0);
    EXPECT_GT(stats.disk_hits, 0);
    EXPECT_GT(stats.bytes_from_disk, 0);
    const int64_t of_tables = driver.rank().BytesFromDisk() - stats.bytes_from_disk;
    EXPECT_GE(of_tables, 0);
    EXPECT_EQ(of_tables > 0, driver.rank().model().plan().disk_table_bytes > 0);
  }
}

TEST(StoredExperts, APromptsLastPageCostsNoSecondPass) {
  const TinyModel model("deepseek_v4");
  Driver driver(WithExpertsOnDisk(model));
  Harness harness(driver);
  const Request request = RequestFor(driver, 2 * kPageTokens - 1, 1, 1);
  harness.Run(request);
  EXPECT_EQ(driver.Stats().steps, 1);
  const RequestEvent again = harness.Run(request);
  EXPECT_EQ(again.cached_tokens, kPageTokens);
  ExpectSameScores(again.scores, harness.outcome(0).scores);
}

void ExpectAFailedReadToLeaveNothingWrongBehind(const EngineOptions& options,
                                                const std::string& cause) {
  const std::filesystem::path shard = options.model_path / "model.safetensors";
  const std::string bytes = File(shard, File::Mode::kRead).Read(0, 1 << 30);
  Driver driver(options);
  Harness harness(driver);
  const Request request = RequestFor(driver, 150, 1);

  std::filesystem::resize_file(shard, 0);
  const RequestEvent failed = harness.Run(request);
  ASSERT_EQ(failed.finish_reason, FinishReason::kError);
  EXPECT_THAT(failed.error->what(), HasSubstr(cause));
  EXPECT_TRUE(failed.tokens.empty());

  File(shard, File::Mode::kUpdate).Write(0, bytes);
  Harness later(driver);
  EXPECT_EQ(later.Run(request).cached_tokens, 0);
  ExpectSameAsAlone(later, options);
}

TEST(StoredExperts, AFailedReadEndsOnlyItsRequest) {
  const TinyModel model("deepseek_v4");
  ExpectAFailedReadToLeaveNothingWrongBehind(WithExpertsOnDisk(model),
                                             "cannot read an expert from model.safetensors");
}

TEST(StoredTables, AFailedReadEndsOnlyItsRequest) {
  const TinyModel model("deepseek_v41");
  EngineOptions options = WithExpertsOnDisk(model);
  options.disk_expert_share.reset();
  ExpectAFailedReadToLeaveNothingWrongBehind(options, "model.safetensors: cannot read row");
}

TEST(StoredTables, KeepRowsOnlyUntilARequestHasASalt) {
  const TinyModel model("deepseek_v41");
  Driver driver(WithExpertsOnDisk(model));
  Harness harness(driver);
  Request request = RequestFor(driver, 20, 1);
  const auto bytes_to_run = [&](const std::string& salt) {
    request.cache_salt = salt;
    const int64_t before = driver.rank().model().TableBytesRead();
    harness.Run(request);
    return driver.rank().model().TableBytesRead() - before;
  };
  const int64_t cold = bytes_to_run("");
  EXPECT_GT(cold, 0);
  EXPECT_EQ(bytes_to_run(""), 0);
  const int64_t salted = bytes_to_run("one");
  EXPECT_GE(salted, cold);
  EXPECT_EQ(bytes_to_run("another"), salted);
  EXPECT_EQ(bytes_to_run(""), salted);
}

TEST(StoredExperts, StartWarmOnlyFromAWholeProfile) {
  const TinyModel model("deepseek_v3");
  const EngineOptions options = WithExpertsOnDisk(model);
  const auto run = [&] {
    Driver driver(options);
    Harness(driver).Run(RequestFor(driver, 5, 1));
    return driver.rank().model().store()->Describe();
  };
  EXPECT_THAT(run(), HasSubstr("from cold"));
  EXPECT_THAT(run(), HasSubstr("as in the last run"));
  WriteFile(*std::filesystem::directory_iterator(*options.cache_folder / "placement"), "damaged");
  EXPECT_THAT(run(), HasSubstr("from cold"));
}

TEST(Simulations, FollowTheTraceAndKeepTheMeanNumberOfTokens) {
  constexpr int kTokens = 300;
  const TinyModel model("dspark");
  EngineOptions options = model.options();
  Driver plain(options);
  const ModelConfig& config = plain.rank().model().config();
  const int layer = config.num_hidden_layers - 1;
  const int top_k = config.moe.num_experts_per_tok;
  std::string trace = {static_cast<char>(layer), 1, static_cast<char>(top_k), 0};
  for (int i = 0; i < 2 * kTokens * top_k; ++i) trace += static_cast<char>(1 + i % top_k);
  WriteFile(options.routing_traces.emplace_back(options.model_path / "trace"), trace);
  options.simulate_acceptance = 2.5;

  Driver driver(options);
  EXPECT_THAT(driver.info().simulations,
              testing::ElementsAre("random weights", "replayed routing", HasSubstr("2.5 tokens")));
  Harness harness(driver);
  harness.Add(RequestFor(driver, 3, 1, kTokens));
  harness.Advance();
  driver.CountExperts(true);
  harness.Drain();
  const EngineStats stats = driver.Stats();
  // The mean of 120 steps deviates by about 0.15.
  EXPECT_NEAR(1 + 1.0 * stats.accepted_tokens / stats.drafts, 2.5, 0.45);
  const std::vector<int32_t> counts = driver.rank().model().TakeExpertCounts()[layer];
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    EXPECT_EQ(counts[expert],
              expert >= 1 && expert <= top_k ? stats.drafts + stats.draft_tokens : 0);
  }

  options.load_format = LoadFormat::kSafetensors;
  EXPECT_TRUE(FailsWith("--load-format dummy", [&] { Driver{options}; }));
}

}  // namespace
}  // namespace hadal
