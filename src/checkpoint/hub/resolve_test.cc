#include "checkpoint/hub/resolve.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/shards.h"
#include "checkpoint/testing/mock_hub.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;
using enum ModelFiles;

using HubTest = MockHubTest;

TEST_F(HubTest, DownloadsOnlyNeededFilesIntoTheStandardLayout) {
  const fs::path folder = Resolve();
  EXPECT_EQ(folder, ModelCache() / "snapshots" / commit);
  EXPECT_EQ(ReadTextFile(ModelCache() / "refs/main"), commit);
  EXPECT_EQ(ListFolder(folder), (std::vector<std::string>{"config.json", "encoding", kShard,
                                                          "model.safetensors.index.json"}));
  EXPECT_EQ(ReadTextFile(folder / kShard), files[kShard]);
  // As `git hash-object` gives it.
  EXPECT_TRUE(fs::exists(ModelCache() / "blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b"));
  EXPECT_EQ(fs::read_symlink(folder / "encoding/encoding_dsv4.py"),
            "../../../blobs/" + HashOf("encoding/encoding_dsv4.py"));
}

TEST_F(HubTest, WeightsWaitUntilAskedForAndComeOnce) {
  EXPECT_TRUE(fs::exists(Resolve(kWithoutWeights) / "config.json"));
  EXPECT_EQ(hub.CountRequests(kShard), 0);
  auto other = std::async(std::launch::async, [&] { return Resolve(); });
  EXPECT_EQ(Resolve(), other.get());
  commit = std::string(40, 'b');
  EXPECT_EQ(ReadTextFile(Resolve() / kShard), files[kShard]);
  EXPECT_EQ(storage.CountRequests("GET"), 1);
}

TEST_F(HubTest, AnObserverFollowsTheDownloadToItsEnd) {
  Resolve(kWithoutWeights);
  FetchProgress last;
  options.on_progress = [&](const FetchProgress& progress) { last = progress; };
  Resolve();
  EXPECT_EQ(last.verb, "downloaded");
  EXPECT_EQ(last.done_bytes, std::ssize(files[kShard]));
  EXPECT_EQ(last.total_bytes, last.done_bytes);
}

TEST_F(HubTest, TokenGoesToTheHubAndNotToStorage) {
  options.token = "hf_example";
  Resolve();
  EXPECT_EQ(hub.CountRequests("Authorization: Bearer hf_example\r\n"), hub.CountRequests(""));
  EXPECT_EQ(storage.CountRequests("GET"), 1);
  EXPECT_EQ(storage.CountRequests("hf_example"), 0);
}

TEST_F(HubTest, ResumesAfterEachBrokenConnection) {
  bytes_per_connection = 100;
  EXPECT_EQ(ReadTextFile(Resolve() / kShard), files[kShard]);
  EXPECT_EQ(storage.CountRequests("Range: bytes=1000-"), 1);
}

TEST_F(HubTest, RefusesAFileOfAnotherSizeThanAnnounced) {
  announced_bytes = 10;
  EXPECT_TRUE(FailsWith("more than the 10 bytes", [&] { Resolve(); }));
  announced_bytes = 2000;
  EXPECT_TRUE(FailsWith("only 1080 of 2000 bytes", [&] { Resolve(); }));
}

TEST_F(HubTest, ChecksDiskSpaceBeforeDownloading) {
  announced_bytes = 2 * fs::space(cache.path()).available;
  if (*announced_bytes > size_t{1} << 44) GTEST_SKIP() << "no file can be too large for this disk";
  EXPECT_TRUE(FailsWith("set HF_HOME", [&] { Resolve(); }));
  EXPECT_EQ(storage.CountRequests(""), 0);
}

TEST_F(HubTest, RetriesABusyHubButNotARefusal) {
  int busy_replies = 3;
  intercept = [&](const auto&) {
    return busy_replies-- > 0 ? std::optional(HttpReplyText(503)) : std::nullopt;
  };
  EXPECT_TRUE(fs::exists(Resolve() / kShard));
  intercept = [](const auto&) { return HttpReplyText(401); };
  EXPECT_TRUE(FailsWith("set HF_TOKEN", [&] { ResolveModel("owner/gated", kAll, options); }));
  EXPECT_EQ(hub.CountRequests("owner/gated"), 1);
}

TEST_F(HubTest, WaitsForAsLongAsARateLimitSays) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point reset = Clock::now() + std::chrono::seconds(1);
  intercept = [&](const std::string& request) -> std::optional<std::string> {
    if (request.find(kShard) == std::string::npos || Clock::now() >= reset) return std::nullopt;
    return HttpReplyText(429, "RateLimit: \"resolvers\";r=0;t=1\r\n");
  };
  EXPECT_EQ(ReadTextFile(Resolve() / kShard), files[kShard]);
  EXPECT_LE(hub.CountRequests(kShard), 3);
}

TEST_F(HubTest, RateLimitThatDoesNotEndIsNamed) {
  intercept = [](const auto&) { return HttpReplyText(429); };
  EXPECT_TRUE(FailsWith("429, too many requests; try again later", [&] { Resolve(); }));
  EXPECT_EQ(hub.CountRequests(""), 11);
  intercept = [](const auto&) { return HttpReplyText(429, "Retry-After: 86400\r\n"); };
  EXPECT_TRUE(FailsWith("try again in 86400 s", [&] { Resolve(); }));
}

TEST_F(HubTest, RateLimitDoesNotHoldUpACachedModel) {
  const fs::path folder = Resolve();
  intercept = [](const auto&) { return HttpReplyText(429, "Retry-After: 300\r\n"); };
  EXPECT_EQ(Resolve(), folder);
}

TEST_F(HubTest, StopEndsAWait) {
  std::stop_source source;
  options.stop = source.get_token();
  intercept = [](const auto&) { return HttpReplyText(429, "Retry-After: 300\r\n"); };
  auto result = std::async(std::launch::async, [&] { Resolve(); });
  result.wait_for(std::chrono::milliseconds(50));
  source.request_stop();
  EXPECT_TRUE(FailsWith("was stopped", [&] { result.get(); }));
}

TEST_F(HubTest, StaleTokenDoesNotBlockAPublicModel) {
  options.token = "hf_stale";
  intercept = [](const std::string& request) -> std::optional<std::string> {
    const auto has = [&](const char* part) { return request.find(part) != std::string::npos; };
    if (!has("hf_stale") && !has("owner/gated")) return std::nullopt;
    return HttpReplyText(401);
  };
  EXPECT_EQ(ReadTextFile(Resolve() / kShard), files[kShard]);
  EXPECT_EQ(hub.CountRequests("hf_stale"), 1);
  EXPECT_TRUE(FailsWith("hf auth login", [&] { ResolveModel("owner/gated", kAll, options); }));
}

TEST_F(HubTest, CheckSeesHeadersAndRefusesBeforeAnyWeightIsFetched) {
  fs::path seen;
  const ModelPreview refuse = [&](const fs::path& folder, int64_t download_bytes) {
    seen = folder;
    EXPECT_EQ(download_bytes, 1080);
    EXPECT_EQ(ReadTextFile(folder / "encoding/encoding_dsv4.py"), "TEXT = ''");
    EXPECT_EQ(Checkpoint(folder).Find("w")->shape, Shape{1000});
    Fail(ErrorCode::kUnsupported, "{}: is refused", (folder / kShard).string());
  };
  const auto resolve = [&] { ResolveModel("owner/name", kAll, options, refuse); };
  EXPECT_TRUE(FailsWith("owner/name/model-1.safetensors: is refused", resolve));
  EXPECT_EQ(storage.CountRequests("bytes=0-7\r") + storage.CountRequests("bytes=8-79\r"),
            storage.CountRequests(""));
  EXPECT_FALSE(fs::exists(seen));
  honours_ranges = false;
  EXPECT_TRUE(FailsWith("is refused", resolve));
  EXPECT_FALSE(fs::exists(BlobOf(kShard)));

  Resolve();
  EXPECT_NO_THROW(resolve());
}

TEST_F(HubTest, PreviewCountsWhatIsLeftToDownload) {
  using Seen = std::pair<int64_t, bool>;
  const auto preview = [&] {
    Seen seen;
    PreviewModel("owner/name", options, [&](const fs::path& folder, int64_t download_bytes) {
      seen = {download_bytes, fs::exists(folder / kShard)};
    });
    return seen;
  };
  EXPECT_EQ(preview(), Seen(1080, true));
  options.offline = true;
  EXPECT_EQ(preview(), Seen(1000, false));
  options.offline = false;
  Resolve();
  EXPECT_EQ(preview(), Seen(0, true));
}

TEST_F(HubTest, FallsBackToTheLastCompleteCopy) {
  const fs::path complete = Resolve();
  commit = std::string(40, 'b');
  EXPECT_NE(Resolve(kWithoutWeights), complete);
  intercept = [](const auto&) { return ""; };
  EXPECT_EQ(Resolve(), complete);
}

TEST_F(HubTest, OfflineMakesNoRequestAndNeedsAllShards) {
  const fs::path folder = Resolve(kWithoutWeights);
  const int requests = hub.CountRequests("");
  options.offline = true;
  EXPECT_EQ(Resolve(kWithoutWeights), folder);
  options.revision = commit;
  EXPECT_EQ(Resolve(kWithoutWeights), folder);
  EXPECT_TRUE(FailsWith("HF_HUB_OFFLINE", [&] { Resolve(); }));
  EXPECT_EQ(hub.CountRequests(""), requests);
}

TEST_F(HubTest, NamesFromTheHubStayInsideTheCache) {
  files["model.safetensors.index.json"] = R"({"weight_map": {"w": "../w.safetensors"}})";
  files["encoding/../x.py"] = "";
  EXPECT_TRUE(FailsWith("inside the model's folder", [&] { Resolve(); }));
  EXPECT_EQ(hub.CountRequests("x.py"), 0);

  commit = std::string(40, 'b');
  intercept = [](const std::string& request) {
    return request.starts_with("HEAD") ? std::optional(HttpReplyText(200, "ETag: ../x\r\n"))
                                       : std::nullopt;
  };
  EXPECT_TRUE(FailsWith("no valid hash", [&] { Resolve(); }));
  fs::remove_all(ModelCache());
  commit = "../x";
  EXPECT_TRUE(FailsWith("names no commit", [&] { Resolve(); }));
}

TEST_F(HubTest, RedirectsMustEndAndStayOnTheWeb) {
  intercept = [](const auto&) { return HttpReplyText(302, "Location: /again\r\n"); };
  EXPECT_TRUE(FailsWith("more than 10 times", [&] { Resolve(); }));
  intercept = [&](const auto&) {
    return HttpReplyText(302, fmt::format("Location: file://{}/x\r\n", cache.path().string()));
  };
  EXPECT_TRUE(FailsWith("is not HTTPS", [&] { Resolve(); }));
}

TEST_F(HubTest, RepositoryInAnotherFormatIsRefusedByName) {
  files = {{"q4/model.onnx", ""}};
  EXPECT_TRUE(FailsWith("ONNX", [&] { Resolve(kWithoutWeights); }));
}

TEST_F(HubTest, LocalPathsNeverReachTheHub) {
  const auto resolve = [&](const fs::path& path) { return ResolveModel(path, kAll, options); };
  EXPECT_TRUE(FailsWith("has no config.json", [&] { resolve(cache.path()); }));
  WriteFile(cache.path() / "config.json", "{}");
  WriteFile(cache.path() / "model.onnx", "");
  EXPECT_EQ(resolve(cache.path()), cache.path());
  EXPECT_TRUE(FailsWith("give the folder", [&] { resolve(cache.path() / "config.json"); }));
  const fs::path config = cache.path() / "config.json";
  EXPECT_EQ(ResolveModel(config, kWithoutWeights, options), config);
  EXPECT_TRUE(FailsWith("ONNX", [&] { resolve(cache.path() / "model.onnx"); }));
  EXPECT_TRUE(FailsWith("no such file", [&] { resolve("models/missing.gguf"); }));
  for (const char* name : {"", "missing", "./missing", "../missing", "/missing", "a/b/c", "a/b?"}) {
    EXPECT_TRUE(FailsWith("neither a folder nor a Hub id", [&] { resolve(name); })) << name;
  }
  EXPECT_EQ(hub.CountRequests(""), 0);
}

// The other tests take no options from the environment, so this one may change it.
TEST(HubOptionsTest, FollowsTheVariablesOfThePythonLibraries) {
  const TempFolder home;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE",
                           "HUGGINGFACE_HUB_CACHE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
    unsetenv(name);
  }
  setenv("HF_HOME", home.path().c_str(), 1);
  setenv("HF_HUB_OFFLINE", "0", 1);
  WriteFile(home.path() / "token", "from_file\r\n");
  HubOptions options = HubOptions::FromEnvironment();
  EXPECT_EQ(options.token, "from_file");
  EXPECT_EQ(options.cache_folder, home.path() / "hub");
  EXPECT_FALSE(options.offline);

  setenv("HF_TOKEN", "from_variable", 1);
  setenv("HF_HUB_CACHE", "elsewhere", 1);
  setenv("HF_HUB_OFFLINE", "True", 1);
  options = HubOptions::FromEnvironment();
  EXPECT_EQ(options.token, "from_variable");
  EXPECT_EQ(options.cache_folder, "elsewhere");
  EXPECT_TRUE(options.offline);

  setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", 1);
  EXPECT_EQ(HubOptions::FromEnvironment().token, "");
}

}  // namespace
}  // namespace hadal
