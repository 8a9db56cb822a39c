#include "checkpoint/hub.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <map>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/log.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/shards.h"
#include "checkpoint/testing/loopback_server.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;
using enum ModelFiles;

constexpr const char* kShard = "model-1.safetensors";

std::string Reply(int status, std::string_view headers = {}, std::string_view body = {}) {
  return fmt::format("HTTP/1.1 {} X\r\nContent-Length: {}\r\n{}\r\n{}", status, body.size(),
                     headers, body);
}

std::string EtagOf(const std::string& contents) {
  return fmt::format("{:040x}", std::hash<std::string>()(contents));
}

// As on the real Hub, shards redirect to a storage server, and small files to another path.
class HubTest : public testing::Test {
 protected:
  HubTest() {
    SetLogLevel(LogLevel::kError);
    setenv("no_proxy", "127.0.0.1", 1);
    for (int i = 0; i < 500; ++i) files[kShard] += std::to_string(i);
  }

  fs::path Resolve(ModelFiles wanted = kAll) const {
    return ResolveModel("owner/name", wanted, options);
  }

  static std::string FileName(const std::string& request) {
    const size_t start = request.find('/', request.find("/resolve/") + 9) + 1;
    return request.substr(start, request.find(' ', start) - start);
  }

  std::string AnswerAsHub(const std::string& request) {
    if (intercept) {
      if (const std::optional<std::string> reply = intercept(request)) return *reply;
    }
    if (request.starts_with("GET /api/models/owner/name/revision/")) {
      std::string siblings;
      for (const auto& file : files) {
        siblings += fmt::format(R"(,{{"rfilename": "{}"}})", file.first);
      }
      return Reply(200, "",
                   fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", commit, siblings.substr(1)));
    }
    if (request.find(" /cached/") != std::string::npos) return AnswerAsStorage(request);
    const std::string name = FileName(request);
    if (!files.contains(name)) return Reply(404);
    if (!name.ends_with(".safetensors")) {
      return Reply(307, fmt::format("Location: /cached/resolve/0/{}\r\n", name));
    }
    return Reply(
        302,
        fmt::format("Location: {}/resolve/0/{}\r\nX-Linked-ETag: \"{}\"\r\nX-Linked-Size: {}\r\n",
                    storage.url(), name, EtagOf(files[name]),
                    announced_bytes.value_or(files[name].size())));
  }

  std::string AnswerAsStorage(const std::string& request) const {
    const std::string& contents = files.at(FileName(request));
    const std::string etag = fmt::format("ETag: W/\"{}\"\r\n", EtagOf(contents));
    const size_t range = request.find("Range: bytes=");
    if (range == std::string::npos || !honours_ranges) return Cut(Reply(200, etag, contents));
    const size_t first = std::stoul(request.substr(range + 13));
    return Cut(Reply(206, etag, contents.substr(first)));
  }

  std::string Cut(const std::string& reply) const {
    return reply.substr(0, reply.find("\r\n\r\n") + 4 + bytes_per_connection);
  }

  fs::path ModelCache() const { return cache.path() / "models--owner--name"; }
  fs::path PartialShard() {
    return ModelCache() / "blobs" / (EtagOf(files[kShard]) + ".incomplete");
  }

  std::map<std::string, std::string> files = {
      {"README.md", "unneeded"},
      {"config.json", "{}"},
      {"consolidated.safetensors", "unneeded"},
      {"encoding/encoding_dsv4.py", "TEXT = ''"},
      {"inference/model.py", "unneeded"},
      {"model.safetensors.index.json", R"({"weight_map": {"w": "model-1.safetensors"}})"},
  };
  std::string commit = std::string(40, 'a');
  std::function<std::optional<std::string>(const std::string&)> intercept;
  std::optional<size_t> announced_bytes;
  size_t bytes_per_connection = 1 << 20;
  bool honours_ranges = true;

  TempFolder cache;
  LoopbackServer storage{[this](const std::string& request) { return AnswerAsStorage(request); }};
  LoopbackServer hub{[this](const std::string& request) { return AnswerAsHub(request); }};
  HubOptions options = {.endpoint = hub.url(), .cache_folder = cache.path(), .first_retry_delay{}};
};

TEST_F(HubTest, DownloadsOnlyNeededFilesIntoTheStandardLayout) {
  const fs::path folder = Resolve();
  EXPECT_EQ(folder, ModelCache() / "snapshots" / commit);
  EXPECT_EQ(ReadTextFile(ModelCache() / "refs/main"), commit);
  EXPECT_EQ(ListFolder(folder), (std::vector<std::string>{"config.json", "encoding", kShard,
                                                          "model.safetensors.index.json"}));
  EXPECT_EQ(ReadTextFile(folder / kShard), files[kShard]);
  EXPECT_EQ(fs::read_symlink(folder / "encoding/encoding_dsv4.py"),
            "../../../blobs/" + EtagOf("TEXT = ''"));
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
  EXPECT_EQ(storage.CountRequests("Range: bytes=1300-"), 1);
}

TEST_F(HubTest, ResumesWhatAnEarlierRunLeftEvenWithoutRanges) {
  for (const bool ranges : {true, false}) {
    honours_ranges = ranges;
    fs::remove_all(ModelCache());
    WriteFile(PartialShard(), "kept");
    EXPECT_EQ(ReadTextFile(Resolve() / kShard), "kept" + files[kShard].substr(4));
  }
}

TEST_F(HubTest, GivesUpWithoutHeadwayAndKeepsWhatItHas) {
  Resolve(kWithoutWeights);
  bytes_per_connection = 100;
  honours_ranges = false;
  EXPECT_TRUE(FailsWith(kShard, [&] { Resolve(); }));
  EXPECT_EQ(ReadTextFile(PartialShard()), files[kShard].substr(0, 100));
  EXPECT_FALSE(fs::exists(Resolve(kWithoutWeights) / kShard));
}

TEST_F(HubTest, RefusesAFileOfAnotherSizeThanAnnounced) {
  announced_bytes = 10;
  EXPECT_TRUE(FailsWith("more than the 10 bytes", [&] { Resolve(); }));
  announced_bytes = 2000;
  EXPECT_TRUE(FailsWith("only 1390 of 2000 bytes", [&] { Resolve(); }));
}

TEST_F(HubTest, ChecksDiskSpaceBeforeDownloading) {
  announced_bytes = 2 * fs::space(cache.path()).available;
  if (*announced_bytes > size_t{1} << 44) GTEST_SKIP() << "no file can be too large for this disk";
  EXPECT_TRUE(FailsWith("set HF_HOME", [&] { Resolve(); }));
  EXPECT_EQ(storage.CountRequests(""), 0);
}

TEST_F(HubTest, RetriesABusyHubButNotARefusal) {
  int busy_replies = 2;
  intercept = [&](const auto&) {
    return busy_replies-- > 0 ? std::optional(Reply(429)) : std::nullopt;
  };
  EXPECT_TRUE(fs::exists(Resolve() / kShard));
  intercept = [](const auto&) { return Reply(401); };
  EXPECT_TRUE(FailsWith("set HF_TOKEN", [&] { ResolveModel("owner/gated", kAll, options); }));
  EXPECT_EQ(hub.CountRequests("owner/gated"), 1);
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
    return request.starts_with("HEAD") ? std::optional(Reply(200, "ETag: ../x\r\n")) : std::nullopt;
  };
  EXPECT_TRUE(FailsWith("no valid hash", [&] { Resolve(); }));
  fs::remove_all(ModelCache());
  commit = "../x";
  EXPECT_TRUE(FailsWith("names no commit", [&] { Resolve(); }));
}

TEST_F(HubTest, RedirectsMustEndAndStayOnTheWeb) {
  intercept = [](const auto&) { return Reply(302, "Location: /again\r\n"); };
  EXPECT_TRUE(FailsWith("more than 10 times", [&] { Resolve(); }));
  intercept = [&](const auto&) {
    return Reply(302, fmt::format("Location: file://{}/x\r\n", cache.path().string()));
  };
  EXPECT_TRUE(FailsWith("is not HTTPS", [&] { Resolve(); }));
}

TEST_F(HubTest, RepositoryOfGgufFilesIsRefusedByName) {
  files = {{"q4/model.gguf", "GGUF"}};
  EXPECT_TRUE(FailsWith("GGUF", [&] { Resolve(kWithoutWeights); }));
}

TEST_F(HubTest, LocalPathsNeverReachTheHub) {
  const auto resolve = [&](const fs::path& path) { return ResolveModel(path, kAll, options); };
  EXPECT_TRUE(FailsWith("has no config.json", [&] { resolve(cache.path()); }));
  WriteFile(cache.path() / "config.json", "{}");
  WriteFile(cache.path() / "model.gguf", "GGUF");
  EXPECT_EQ(resolve(cache.path()), cache.path());
  EXPECT_TRUE(FailsWith("give the folder", [&] { resolve(cache.path() / "config.json"); }));
  const fs::path config = cache.path() / "config.json";
  EXPECT_EQ(ResolveModel(config, kWithoutWeights, options), config);
  EXPECT_TRUE(FailsWith("GGUF", [&] { resolve(cache.path() / "model.gguf"); }));
  for (const char* name : {"", "missing", "./missing", "../missing", "/missing", "a/b/c", "a/b?"}) {
    EXPECT_TRUE(FailsWith("neither a folder nor a Hub id", [&] { resolve(name); })) << name;
  }
  EXPECT_EQ(hub.CountRequests(""), 0);
}

// The other tests take no options from the environment, so this one may change it.
TEST(HubOptionsTest, FollowsTheVariablesOfThePythonLibraries) {
  const TempFolder home;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE",
                           "HUGGINGFACE_HUB_CACHE"}) {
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
}

}  // namespace
}  // namespace hadal
