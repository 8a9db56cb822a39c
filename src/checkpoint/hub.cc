#include "checkpoint/hub.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <vector>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/hub_download.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

std::string Trim(std::string text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.erase(text.find_last_not_of(kSpace) + 1);
  text.erase(0, text.find_first_not_of(kSpace));
  return text;
}

// The first of these variables that is set and not empty, or else `fallback`.
std::string Variable(std::initializer_list<const char*> names, const std::string& fallback = {}) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

fs::path PathVariable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = Variable(names, fallback);
  return path.starts_with("~/") ? Variable({"HOME"}, ".") + path.substr(1) : path;
}

bool IsTrue(std::string_view value) {
  const std::string text = AsciiLower(value);
  return text == "1" || text == "true" || text == "yes" || text == "on";
}

bool IsHubId(std::string_view model) {
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return std::ranges::count(model, '/') == 1 && std::ranges::all_of(model, is_allowed) &&
         IsSafeFileName(model);
}

bool DescribesModel(const std::string& file) {
  constexpr std::array<std::string_view, 8> kFiles = {
      kConfigFile,      kShardIndexFile,         "generation_config.json",  "hf_quant_config.json",
      "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"};
  const fs::path path = file;
  return std::ranges::count(kFiles, file) > 0 ||
         (IsSafeFileName(file) && path.parent_path() == "encoding" && path.extension() == ".py");
}

void RequireConfig(std::string_view model, const std::vector<std::string>& files) {
  if (std::ranges::count(files, kConfigFile) > 0) return;
  RefuseOtherContainers(model, files);
  Fail(ErrorCode::kNotFound, "{}: has no {}", model, kConfigFile);
}

// The cached snapshot of a revision, if it has the files wanted.
std::optional<fs::path> FindCached(const HubCache& cache, const std::string& revision,
                                   ModelFiles wanted) {
  std::optional<fs::path> snapshot = cache.FindSnapshot(revision);
  if (!snapshot || wanted == ModelFiles::kWithoutWeights) return snapshot;
  try {
    const auto shards = ChooseShards(snapshot->native(), ListFolder(*snapshot), *snapshot);
    const auto is_there = [&](const std::string& shard) { return fs::exists(*snapshot / shard); };
    return std::ranges::all_of(shards, is_there) ? snapshot : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

fs::path ResolveHubId(const std::string& model, ModelFiles wanted, const HubOptions& options) {
  if (!IsSafeFileName(options.revision)) {
    Fail(ErrorCode::kInvalidArgument, "'{}' is not a branch, tag or commit", options.revision);
  }
  const HubCache cache(options.cache_folder, model);
  const std::optional<fs::path> cached = FindCached(cache, options.revision, wanted);
  if (options.offline) {
    if (cached) return *cached;
    Fail(
        ErrorCode::kNotFound,
        "{}: is not a folder, {} has no complete copy of it, and HF_HUB_OFFLINE forbids a download",
        model, options.cache_folder.string());
  }

  const HubClient client(model, options);
  HubRevision revision;
  Retry(options.first_retry_delay, [&] {
    try {
      revision = client.List();
    } catch (const Error& error) {
      if (!cached) Fail(error.code(), "{} (no local folder has that name)", error.what());
      Log(LogLevel::kWarning, "{}; using the cached copy", error.what());
    }
  });
  if (revision.commit.empty()) return *cached;
  RequireConfig(model, revision.files);

  fs::path snapshot = cache.Snapshot(revision.commit);
  std::vector<std::string> small_files;
  std::ranges::copy_if(revision.files, std::back_inserter(small_files), DescribesModel);
  DownloadFiles(client, cache, revision.commit, small_files, options.first_retry_delay);
  if (wanted == ModelFiles::kAll) {
    DownloadFiles(client, cache, revision.commit, ChooseShards(model, revision.files, snapshot),
                  options.first_retry_delay);
  }
  // A newer commit without its weights must not hide an older, complete one from offline use.
  if (wanted == ModelFiles::kAll || !FindCached(cache, options.revision, ModelFiles::kAll)) {
    cache.SetRevision(options.revision, revision.commit);
  }
  return snapshot;
}

}  // namespace

HubOptions HubOptions::FromEnvironment() {
  const fs::path caches = PathVariable({"XDG_CACHE_HOME"}, "~/.cache");
  const fs::path home = PathVariable({"HF_HOME"}, caches / "huggingface");
  HubOptions options;
  options.endpoint = Trim(Variable({"HF_ENDPOINT"}, options.endpoint));
  options.token = Trim(Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  const fs::path token_file = PathVariable({"HF_TOKEN_PATH"}, home / "token");
  if (options.token.empty() && access(token_file.c_str(), R_OK) == 0) {
    options.token = Trim(ReadTextFile(token_file));
  }
  options.cache_folder = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  options.offline = IsTrue(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.ca_file = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  options.ca_folder = Variable({"SSL_CERT_DIR"});
  return options;
}

fs::path ResolveModel(const std::string& model, ModelFiles files, const HubOptions& options) {
  try {
    if (fs::is_directory(model)) {
      RequireConfig(model, ListFolder(model));
      return model;
    }
    if (fs::exists(model)) {
      if (files == ModelFiles::kWithoutWeights && model.ends_with(".json")) return model;
      RefuseOtherContainers(model, {fs::path(model).filename()});
      Fail(ErrorCode::kInvalidArgument, "{}: is a file; give the folder that holds {}", model,
           kConfigFile);
    }
    if (!IsHubId(model)) {
      Fail(ErrorCode::kNotFound, "{}: is neither a folder nor a Hub id of the form OWNER/NAME",
           model);
    }
    return ResolveHubId(model, files, options);
  } catch (const fs::filesystem_error& error) {
    Fail(ErrorCode::kInvalidArgument, "{}: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace hadal
