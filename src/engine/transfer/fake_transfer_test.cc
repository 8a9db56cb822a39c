// The disk cache and the two sides of a split server, under schedulers with FakeDevice.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/file.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <random>
#include <thread>

#include "base/log.h"
#include "base/testing/temp_folder.h"
#include "cache/key_chain.h"
#include "engine/testing/fake_device.h"
#include "engine/testing/workload.h"
#include "engine/transfer/decode_side.h"
#include "engine/transfer/disk_cache.h"
#include "engine/transfer/prefill_side.h"

namespace hadal {
namespace {

struct NodeOptions {
  StepLimits limits{.context_length = 900,
                    .max_sequences = 5,
                    .max_prefill_tokens = 256,
                    .max_decode_rows = 48,
                    .max_drafts = 3};
  PageCacheOptions cache{.num_pages = 40,
                         .num_snapshots = 12,
                         .snapshot_interval = 256,
                         .needs_snapshots = true,
                         .lookahead = 1};
  BufferPlan buffers{.num_pages = 2, .counts = {2, 2, 2}};
};

// The model is the same for one seed, and the sizes differ with each call.
NodeOptions RandomNodeOptions(uint64_t seed, std::mt19937_64& random) {
  NodeOptions options;
  options.limits.max_prefill_tokens = std::array{50, 128, 300, 4096}[random() % 4];
  options.cache.num_pages = 8 + static_cast<int>(random() % 20);
  options.cache.num_host_pages = static_cast<int>(random() % 3);
  options.cache.needs_snapshots = seed % 2 == 0;
  options.cache.num_snapshots = seed % 2 == 0 ? 1 + static_cast<int>(random() % 12) : 0;
  options.cache.lookahead = static_cast<int>(seed / 2 % 2);
  const int count = 1 + static_cast<int>(random() % 3);
  options.buffers = {.num_pages = 1 + static_cast<int>(random() % 4),
                     .counts = {count, count, count}};
  return options;
}

// A driver's loop, with overlapped steps.
struct FakeNode {
  explicit FakeNode(const NodeOptions& options)
      : device(options.cache),
        cache(options.cache, device),
        dock(options.buffers, device),
        scheduler(options.limits, cache, DraftPolicy({}, options.limits.max_drafts), &dock),
        harness(*this, [this] { Advance(); }) {}

  void UseDisk(const std::filesystem::path& folder, int64_t bytes = 1 << 30) {
    disk.emplace(folder, bytes, device.layout());
    routes_for = [this](const Request& request) { return disk->RoutesFor(request, {}); };
  }

  PeerTerms Terms(const std::string& identity = "model\n") {
    return {{.host = "127.0.0.1", .bootstrap_port = 0, .timeout = timeout},
            device.layout(),
            [identity] { return identity; }};
  }

  void Advance() {
    scheduler.MovePages();
    const bool moved = dock.Settle([] {});
    const Step step = scheduler.Schedule();
    if (!step.empty()) {
      device.Launch(step);
      dock.StepLaunched();
      scheduler.Launched();
    }
    if (scheduler.steps_in_flight() > (step.empty() ? 0 : 1)) {
      StepOutput output = device.Wait();
      if (std::exchange(fails_next_step, false)) output.failure.emplace();
      scheduler.Complete(output);
      dock.StepCompleted();
    } else if (step.empty() && !moved) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    beside();
  }

  void Add(RequestId id, const Request& request) {
    scheduler.Add(id, request, routes_for(request));
  }
  void Cancel(RequestId id) { scheduler.Cancel(id); }
  bool idle() const { return scheduler.idle() && dock.idle(); }
  void Audit() const { scheduler.Audit(); }
  std::vector<AddressedEvent> TakeEvents() { return scheduler.TakeEvents(); }

  void ExpectRightTokensAndNothingHeld() {
    for (int i = 0; i < std::ssize(harness.requests()); ++i) {
      const RequestEvent& outcome = harness.outcome(i);
      if (outcome.finish_reason == FinishReason::kError) continue;
      std::vector<int32_t> wanted =
          FakeDevice::GenerateAlone(cache.options(), harness.requests()[i]);
      if (outcome.finish_reason == FinishReason::kCancelled) wanted.resize(outcome.tokens.size());
      ASSERT_EQ(outcome.tokens, wanted) << "request " << i;
    }
    scheduler.FlushCache();
    scheduler.Audit();
    const EngineStats stats = scheduler.Stats();
    ASSERT_EQ(stats.used_pages + stats.cached_pages + stats.host_pages, 0);
    ASSERT_EQ(dock.num_lent(), 0);
  }

  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  bool fails_next_step = false;
  std::function<PageRoutes(const Request&)> routes_for;
  std::function<void()> beside = [] {};
  FakeDevice device;
  PageCache cache;
  Dock dock;
  std::optional<DiskCache> disk;
  std::optional<PrefillSide> prefill;
  std::optional<DecodeSide> decode;
  Scheduler scheduler;
  Harness harness;
};

WorkloadOptions LongPrompts(uint64_t seed) {
  return {.seed = seed,
          .num_requests = 16,
          .vocab_size = FakeDevice::kVocabSize,
          .context_length = 900,
          .max_new_prompt_tokens = 500,
          .max_output_tokens = 150,
          .max_steps_apart = 30};
}

Request RequestOfLength(int length, uint64_t seed = 0) {
  std::mt19937_64 random(seed);
  return {.prompt = RandomTokens(random, length, FakeDevice::kVocabSize),
          .sampling = {.seed = 1},
          .max_tokens = 4};
}

void DamageSomeFiles(const std::filesystem::path& folder, std::mt19937_64& random) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const uint64_t fate = random() % 16;
    if (fate == 0) std::filesystem::remove(entry.path());
    if (fate == 1) std::filesystem::resize_file(entry.path(), random() % 800);
    if (fate == 2) std::fstream(entry.path()).seekp(random() % 800) << "damage";
  }
}

class FakeTransfer : public testing::Test {
 protected:
  FakeTransfer() { SetLogLevel(LogLevel::kError); }
  ~FakeTransfer() override { SetLogLevel(LogLevel::kInfo); }

  TempFolder folder_;
};

TEST_F(FakeTransfer, RandomLoadSurvivesRestartsDamageAndASmallFolder) {
  int64_t disk_tokens = 0;
  TransferStats totals;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const std::filesystem::path folder = folder_.path() / std::to_string(seed);
    for (int start = 0; start < 3; ++start) {
      FakeNode node(RandomNodeOptions(seed, random));
      node.UseDisk(folder, seed % 3 == 0 ? 200'000 : 1 << 30);
      RunRandomWorkload(node.harness, LongPrompts(seed));
      ASSERT_NO_FATAL_FAILURE(node.ExpectRightTokensAndNothingHeld());
      disk_tokens += node.scheduler.Stats().disk_tokens;
      TransferStats stats;
      node.disk->AddStats(stats);
      totals.disk_faults += stats.disk_faults;
      totals.disk_evictions += stats.disk_evictions;
      node.disk.reset();
      if (start == 1) DamageSomeFiles(folder / "v1", random);
    }
  }
  EXPECT_GT(disk_tokens, 10'000);
  EXPECT_GT(totals.disk_faults, 0);
  EXPECT_GT(totals.disk_evictions, 0);
}

TEST_F(FakeTransfer, AConversationResumesAfterItsReplyAndOnlyWithItsSalt) {
  Request request = RequestOfLength(500);
  request.max_tokens = 200;
  request.cache_salt = "one";
  FakeNode first({});
  first.UseDisk(folder_.path());
  request.prompt = Concatenate(request.prompt, first.harness.Run(request).tokens);
  request.max_tokens = 4;

  FakeNode second({});
  second.UseDisk(folder_.path());
  EXPECT_EQ(second.harness.Run(request).cached_tokens, 640);
  EXPECT_EQ(second.device.num_prefilled_tokens, 60);
  request.cache_salt = "two";
  EXPECT_EQ(second.harness.Run(request).cached_tokens, 0);
  second.ExpectRightTokensAndNothingHeld();
}

TEST_F(FakeTransfer, ADamagedPageCostsOnlyWhatFollowsItAndIsWrittenAgain) {
  const Request request = RequestOfLength(800);
  const auto cached_tokens = [&] {
    FakeNode node({});
    node.UseDisk(folder_.path());
    const int cached = node.harness.Run(request).cached_tokens;
    node.ExpectRightTokensAndNothingHeld();
    return cached;
  };
  EXPECT_EQ(cached_tokens(), 0);
  KeyChain chain({}, 1, "", {});
  chain.Append(request.prompt);
  for (const int page : {3, 5}) {
    std::fstream(folder_.path() / "v1" / Record{chain.keys()[page]}.FileName()).seekp(500)
        << "damage";
  }
  EXPECT_EQ(cached_tokens(), 256);
  EXPECT_EQ(cached_tokens(), 768);
}

TEST_F(FakeTransfer, ADiskThatTakesNothingHoldsUpNoRequest) {
  FakeNode node({.cache = {.num_pages = 8}});
  node.UseDisk(folder_.path());
  std::optional<Descriptor> ledger(std::in_place, folder_.path() / "v1/ledger", O_RDWR | O_CREAT);
  ASSERT_EQ(flock(ledger->get(), LOCK_EX), 0);
  for (int i = 0; i < 6; ++i) node.harness.Add(RequestOfLength(700, i));
  for (int i = 0; i < 6; ++i) {
    while (!node.harness.outcome(i).finish_reason) node.harness.Advance();
  }
  TransferStats stats;
  node.disk->AddStats(stats);
  EXPECT_EQ(stats.disk_written_bytes + stats.disk_faults, 0);
  ledger.reset();
  node.harness.Drain();
  node.ExpectRightTokensAndNothingHeld();
}

TEST_F(FakeTransfer, NothingOfAFailedStepIsStored) {
  FakeNode node({});
  node.UseDisk(folder_.path());
  node.fails_next_step = true;
  EXPECT_EQ(node.harness.Run(RequestOfLength(800)).finish_reason, FinishReason::kError);
  TransferStats stats;
  node.disk->AddStats(stats);
  EXPECT_EQ(stats.disk_written_bytes, 0);
  node.ExpectRightTokensAndNothingHeld();
}

TEST_F(FakeTransfer, ADiskThatIsSlowerThanComputingIsNotRead) {
  FakeNode node({});
  node.UseDisk(folder_.path());
  node.harness.Run(RequestOfLength(800));
  node.scheduler.FlushCache();
  node.disk->ObservePrefill(2'000'000'000, 1);
  EXPECT_EQ(node.harness.Run(RequestOfLength(800)).cached_tokens, 0);
}

// Each request of the decode node also goes to the prefill node, as sglang-router sends it.
struct FakePair {
  FakePair(const NodeOptions& first, const NodeOptions& second) : prefill(first), decode(second) {}

  void Join(const std::string& decode_identity = "model\n") {
    prefill.prefill.emplace(prefill.Terms());
    prefill.routes_for = [this](const Request& request) {
      PageRoutes routes;
      if (auto sink = prefill.prefill->Offer(request)) routes.sinks = {sink};
      return routes;
    };
    decode.decode.emplace(decode.Terms(decode_identity));
    decode.routes_for = [this, port = prefill.prefill->port()](Request request) {
      request.handoff = {++num_rooms, "127.0.0.1", port};
      PageRoutes routes = {decode.decode->SourceFor(request)};
      request.max_tokens = std::min(*request.max_tokens, 1);
      if (reaches_prefill) prefill.harness.Add(request);
      return routes;
    };
    decode.beside = [this] { prefill.harness.Advance(); };
  }

  void ExpectRightTokensAndNothingHeld() {
    prefill.harness.Drain();
    prefill.ExpectRightTokensAndNothingHeld();
    decode.ExpectRightTokensAndNothingHeld();
  }

  FakeNode prefill, decode;
  uint64_t num_rooms = 0;
  bool reaches_prefill = true;
};

class FakeSplit : public FakeTransfer {
 protected:
  void SetUp() override {
    try {
      RequireUcx();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_F(FakeSplit, RandomLoadGivesEachRequestItsOwnTokens) {
  int64_t received_tokens = 0;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    NodeOptions first = RandomNodeOptions(seed, random);
    first.cache.num_pages += 100;  // A prompt that finds no room waits for seconds.
    FakePair pair(first, RandomNodeOptions(seed, random));
    pair.Join();
    RunRandomWorkload(pair.decode.harness, LongPrompts(seed));
    pair.prefill.scheduler.FlushCache();
    ASSERT_NO_FATAL_FAILURE(pair.ExpectRightTokensAndNothingHeld());
    received_tokens += pair.decode.scheduler.Stats().received_tokens;
  }
  EXPECT_GT(received_tokens, 10'000);
}

TEST_F(FakeSplit, PagesArriveWhileThePrefillStillRuns) {
  FakePair pair({}, {});
  pair.Join();
  const auto received_bytes = [&] {
    TransferStats stats;
    pair.decode.decode->AddStats(stats);
    return stats.received_bytes;
  };
  pair.decode.beside = [&] {
    const bool may_compute = pair.prefill.device.num_prefilled_tokens < 512 || received_bytes() > 0;
    if (may_compute) return pair.prefill.harness.Advance();
    pair.prefill.scheduler.MovePages();
    if (pair.prefill.scheduler.steps_in_flight() > 0) {
      pair.prefill.scheduler.Complete(pair.prefill.device.Wait());
      pair.prefill.dock.StepCompleted();
    }
    pair.prefill.dock.Settle([] {});
  };
  const int index = pair.decode.harness.Add(RequestOfLength(800));
  while (!pair.decode.harness.outcome(index).finish_reason) pair.decode.harness.Advance();
  pair.decode.harness.Drain();
  EXPECT_EQ(pair.decode.device.num_prefilled_tokens, 800 - 768);
  EXPECT_EQ(pair.decode.harness.outcome(index).cached_tokens, 0);
  pair.ExpectRightTokensAndNothingHeld();
}

TEST_F(FakeSplit, AnotherModelOrALostRequestIsComputedOnTheDecodeSide) {
  for (const bool is_lost : {false, true}) {
    FakePair pair({}, {});
    pair.prefill.timeout = pair.decode.timeout = std::chrono::milliseconds(300);
    pair.reaches_prefill = !is_lost;
    pair.Join(is_lost ? "model\n" : "another\n");
    pair.decode.harness.Run(RequestOfLength(800));
    EXPECT_EQ(pair.decode.device.num_prefilled_tokens, 800);
    pair.ExpectRightTokensAndNothingHeld();
  }
}

}  // namespace
}  // namespace hadal
