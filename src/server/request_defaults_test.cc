#include "server/request_defaults.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "server/routes/routes.h"
#include "server/testing/toy.h"

namespace hadal {
namespace {

TEST(RequestDefaultsTest, FlagsOverrideTheCheckpointOrSetItAside) {
  const TempFolder folder;
  WriteFile(
      folder.path() / "generation_config.json",
      "\xEF\xBB\xBF{\"temperature\": 0.5, \"top_k\": 3, \"min_p\": 0.25, \"top_p\": null}\r\n");
  const auto load = [&](const DefaultsOptions& options) {
    return LoadRequestDefaults(folder.path(), options).sampling;
  };
  const SamplingParams overridden = load({.override_generation_config = R"({"top_k": 1})"});
  EXPECT_EQ(overridden.temperature, 0.5);
  EXPECT_EQ(overridden.top_k, 1);
  EXPECT_EQ(load({.generation_config = "vllm"}).top_k, 0);
  EXPECT_EQ(load({.generation_config = folder.path()}).min_p, 0.25);
  EXPECT_TRUE(FailsWith("nowhere", [&] { load({.generation_config = "nowhere"}); }));
  EXPECT_TRUE(
      FailsWith("stop cannot", [&] { load({.preferred_sampling_params = R"({"stop": "a"})"}); }));
  EXPECT_TRUE(FailsWith("top_p", [&] { load({.preferred_sampling_params = R"({"top_p": 0})"}); }));
}

TEST(RequestDefaultsTest, ARequestOutranksADefaultButNotTheLimit) {
  ServedModelOptions options = ToyOptions();
  options.defaults = {.override_generation_config = R"({"max_new_tokens": 50, "temperature": 0})",
                      .preferred_sampling_params = R"({"max_new_tokens": 20})"};
  const ServedModel model(options);
  const auto settings = [&](const char* body) {
    return ReadCompletion(Field(ParseForTest(body)), model).request.settings;
  };
  EXPECT_EQ(settings(R"({"prompt": "a"})").max_tokens, 20);
  EXPECT_EQ(settings(R"({"prompt": "a"})").sampling.temperature, 0);
  EXPECT_EQ(settings(R"({"prompt": "a", "max_tokens": 99})").max_tokens, 50);
  EXPECT_EQ(settings(R"({"prompt": "a", "temperature": 2})").sampling.temperature, 2);
}

TEST(DefaultModelNameTest, IsAHubIdOrAFoldersOwnName) {
  const TempFolder folder;
  const std::filesystem::path snapshot = folder.path() / "models--org--name/snapshots/abc";
  WriteFile(snapshot / "config.json", "{}");
  EXPECT_EQ(DefaultModelName(snapshot), "org/name");
  EXPECT_EQ(DefaultModelName("org/name"), "org/name");
  WriteFile(folder.path() / "V3.2.json", "{}");
  EXPECT_EQ(DefaultModelName(folder.path() / "V3.2.json"), "V3.2");
  for (const char* path :
       {"examples/toy-v4", "./examples/toy-v4/", "examples/toy-v4/config.json"}) {
    EXPECT_EQ(DefaultModelName(path), "toy-v4");
  }
}

}  // namespace
}  // namespace hadal
