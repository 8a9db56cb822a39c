// Real models on back ends that queue their work as a GPU does, restarted on other ranks.
#include <gtest/gtest.h>

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "engine/driver.h"
#include "engine/testing/deferred_devices.h"
#include "engine/testing/equivalence.h"
#include "engine/testing/random_checkpoint.h"
#include "engine/testing/tiny_model.h"
#include "engine/validate.h"

namespace hadal {
namespace {

struct RestartCase {
  std::string name;
  std::string model;
  std::string patch;
  ParallelOptions before;
  ParallelOptions after;

  friend void PrintTo(const RestartCase& test, std::ostream* out) { *out << test.name; }
};

class Restart : public testing::TestWithParam<RestartCase> {};

TEST_P(Restart, GivesTheScoresOfAColdStartWithoutWaitingForTheDevice) {
  const TinyModel model(GetParam().model, GetParam().patch);
  const TempFolder folder;
  EngineOptions options = model.options();
  WriteRandomCheckpoint(options.model_path);
  options.load_format = LoadFormat::kSafetensors;
  options.context_length = 300;
  options.transfer.disk_cache = folder.path();
  std::mt19937_64 random;
  // The first one's reply crosses the edge of a page.
  std::vector prompts = {RandomTokens(random, 252, 4), RandomTokens(random, 140, 4)};

  for (const bool is_restarted : {false, true}) {
    options.parallel = is_restarted ? GetParam().after : GetParam().before;
    options.chunked_prefill_size = (is_restarted ? 64 : 100) * options.parallel.dp_size;
    const auto devices = std::make_shared<DeferredDevices>();
    Driver driver(options, devices);
    const int synchronizations = devices->counts().front().synchronizations;
    Harness harness(driver);
    for (const std::vector<int32_t>& prompt : prompts) {
      harness.Add(ValidateRequest(
          {.prompt = prompt, .max_tokens = 8, .ignore_eos = true, .logprobs = 2}, driver.info()));
    }
    harness.Drain();
    EXPECT_EQ(devices->counts().front().synchronizations, synchronizations);
    EXPECT_EQ(driver.Stats().used_pages, 0);
    EXPECT_EQ(driver.Stats().disk_tokens, is_restarted ? 256 + 128 : 0);
    if (is_restarted) ExpectSameAsAlone(harness, options);
    prompts[0] = Concatenate(prompts[0], harness.outcome(0).tokens);
  }
}

INSTANTIATE_TEST_SUITE_P(
    DiskCache, Restart,
    testing::Values(RestartCase{"SparseMla", "deepseek_v32", "{}", {}, {.tp_size = 2}},
                    RestartCase{"Rings", "deepseek_v4", "{}", {.tp_size = 2, .dp_size = 2}, {}},
                    RestartCase{
                        "RingsIntoGroups", "dspark", "{}", {}, {.tp_size = 4, .dp_size = 2}},
                    RestartCase{"SharedEntries", "deepseek_v41", "{}", {}, {}},
                    RestartCase{"KeyHeads",
                                "llama",
                                R"({"num_attention_heads": 8, "num_key_value_heads": 4,
                                    "head_dim": 32})",
                                {.tp_size = 4},
                                {.tp_size = 2}}),
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace hadal
