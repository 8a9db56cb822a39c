#include "checkpoint/hub/repository.h"

#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/shards.h"

namespace hadal {

HubRepository::HubRepository(std::string id, const HubOptions& hub_options)
    : model(std::move(id)), options(hub_options), cache(hub_options, model) {
  if (!IsSafeFileName(options.revision)) {
    Fail(ErrorCode::kInvalidArgument, "'{}' is not a branch, tag or commit", options.revision);
  }
}

void HubRepository::List(bool is_cached) {
  if (options.offline) {
    if (is_cached) return;
    Fail(ErrorCode::kNotFound,
         "{}: is not a folder, {} has no complete copy of it, and --offline or HF_HUB_OFFLINE "
         "forbids a download",
         model, options.cache_folder.string());
  }
  client.emplace(model, options);
  try {
    listing = client->List(is_cached ? Patience::kNone : Patience::kFull);
  } catch (const Error& error) {
    options.ThrowIfStopped();
    if (!is_cached && error.code() == ErrorCode::kOverloaded) throw;
    if (!is_cached) Fail(error.code(), "{} (no local folder has that name)", error.what());
    Log(LogLevel::kWarning, "{}; using the cached copy", error.what());
  }
}

void HubRepository::RequireSoundLinks(const std::filesystem::path& snapshot,
                                      const std::vector<std::string>& names,
                                      const std::string& tag) const {
  std::vector<HubFile> files;
  for (const std::string& name : names) {
    if (auto file = cache.DescribeLink(snapshot.filename(), name)) files.push_back(*file);
  }
  const std::vector<HubFile> damaged = FindUnsound(cache, files);
  if (damaged.empty()) return;
  Fail(ErrorCode::kInvalidArgument,
       "{}: is damaged: it does not match its hash. With the Hub in reach, 'hadal download {}{}{} "
       "--revision {}' fetches it again",
       (snapshot / damaged.front().name).string(), model, tag.empty() ? "" : ":", tag,
       snapshot.filename().string());
}

StandInFolder::StandInFolder()
    : root_(std::filesystem::temp_directory_path() / ("hadal-" + UniqueSuffix())),
      path_(root_ / "snapshots" / "headers") {
  std::filesystem::create_directories(path_);
}

StandInFolder::~StandInFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

void StandInFolder::As(const std::string& model, const std::function<void()>& action) const {
  try {
    action();
  } catch (const Error& error) {
    std::string message = error.what();
    const size_t at = message.find(path_.native());
    if (at == std::string::npos) throw;
    throw Error(error.code(), message.replace(at, path_.native().size(), model));
  }
}

}  // namespace hadal
