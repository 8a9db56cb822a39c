// A Hub with one model, "owner/name", on loopback ports. As on the real one, shards redirect to a
// storage server, and small files to another path.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/testing/temp_folder.h"
#include "checkpoint/hub/resolve.h"
#include "checkpoint/testing/loopback_server.h"

namespace hadal {

std::string HttpReplyText(int status, std::string_view headers = {}, std::string_view body = {});

class MockHubTest : public testing::Test {
 protected:
  static constexpr const char* kShard = "model-1.safetensors";

  MockHubTest();

  std::filesystem::path Resolve(ModelFiles wanted = ModelFiles::kAll) const {
    return ResolveModel("owner/name", wanted, options);
  }
  std::string HashOf(const std::string& name) const;
  std::filesystem::path ModelCache() const { return cache.path() / "models--owner--name"; }
  std::filesystem::path BlobOf(const std::string& name) const {
    return ModelCache() / "blobs" / HashOf(name);
  }
  std::vector<std::filesystem::path> PartialFiles() const;

  std::map<std::string, std::string> files = {
      {"README.md", "unneeded"},
      {"config.json", "{}"},
      {"consolidated.safetensors", "unneeded"},
      {"encoding/encoding_dsv4.py", "TEXT = ''"},
      {"inference/model.py", "unneeded"},
      {"model.safetensors.index.json",
       R"({"metadata": {"total_size": 1000}, "weight_map": {"w": "model-1.safetensors"}})"},
  };
  std::string commit = std::string(40, 'a');
  // May answer a request to the Hub in its place.
  std::function<std::optional<std::string>(const std::string& request)> intercept;
  // May change a shard on its way, or hold it up.
  std::function<void(std::string& contents)> in_transit;
  std::optional<size_t> announced_bytes;
  size_t bytes_per_connection = 1 << 20;
  bool honours_ranges = true;

  TempFolder cache;
  LoopbackServer storage{[this](const std::string& request) { return AnswerAsStorage(request); }};
  LoopbackServer hub{[this](const std::string& request) { return AnswerAsHub(request); }};
  HubOptions options = {.endpoint = hub.url(), .cache_folder = cache.path(), .first_retry_delay{}};

 private:
  std::string AnswerAsHub(const std::string& request);
  std::string AnswerAsStorage(const std::string& request) const;
};

}  // namespace hadal
