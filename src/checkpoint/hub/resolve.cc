#include "checkpoint/hub/resolve.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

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

std::vector<std::string> SmallFilesIn(const fs::path& snapshot) {
  std::vector<std::string> names = ListFolder(snapshot);
  if (fs::is_directory(snapshot / "encoding")) {
    for (const std::string& name : ListFolder(snapshot / "encoding")) {
      names.push_back("encoding/" + name);
    }
  }
  std::erase_if(names, [](const std::string& name) { return !DescribesModel(name); });
  return names;
}

// Nothing unless all of them are there.
std::optional<std::vector<std::string>> ShardsIn(const fs::path& snapshot) {
  try {
    auto shards = ChooseShards(snapshot.native(), ListFolder(snapshot), snapshot);
    const auto is_there = [&](const std::string& shard) { return fs::exists(snapshot / shard); };
    if (std::ranges::all_of(shards, is_there)) return shards;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// For when the Hub is not asked, so that nothing can be fetched again.
void RequireSoundLinks(const std::string& model, const HubCache& cache, const fs::path& snapshot,
                       const std::vector<std::string>& names) {
  std::vector<HubFile> files;
  for (const std::string& name : names) {
    if (auto file = cache.DescribeLink(snapshot.filename(), name)) files.push_back(*file);
  }
  const std::vector<HubFile> damaged = FindUnsound(cache, files);
  if (damaged.empty()) return;
  Fail(ErrorCode::kInvalidArgument,
       "{}: is damaged: it does not match its hash. With the Hub in reach, 'hadal download {} "
       "--revision {}' fetches it again",
       (snapshot / damaged.front().name).string(), model, snapshot.filename().string());
}

// People also name a snapshot by its path. They may have edited its small files on purpose.
void CheckShardsIfSnapshot(const fs::path& folder, HubOptions options) {
  constexpr std::string_view kPrefix = "models--";
  const fs::path snapshot = fs::canonical(folder);
  const fs::path repository = snapshot.parent_path().parent_path();
  std::string model = repository.filename();
  const size_t dashes = model.find("--", kPrefix.size());
  if (!model.starts_with(kPrefix) || dashes == std::string::npos) return;
  model = model.replace(dashes, 2, "/").substr(kPrefix.size());
  options.cache_folder = repository.parent_path();
  const HubCache cache(options, model);
  const auto shards = ShardsIn(snapshot);
  if (shards && cache.Snapshot(snapshot.filename()) == snapshot) {
    RequireSoundLinks(model, cache, snapshot, *shards);
  }
}

// A temporary folder with links to a snapshot's small files. Its file system, unlike the cache's,
// can be counted on to have sparse files.
class StandInFolder {
 public:
  explicit StandInFolder(const fs::path& snapshot)
      : path_(fs::temp_directory_path() / ("hadal-" + UniqueSuffix())) {
    fs::create_directory(path_);
    for (const std::string& name : SmallFilesIn(snapshot)) {
      fs::create_directories((path_ / name).parent_path());
      fs::create_symlink(fs::absolute(snapshot / name), path_ / name);
    }
  }
  StandInFolder(const StandInFolder&) = delete;
  StandInFolder& operator=(const StandInFolder&) = delete;
  ~StandInFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

  // Errors name the model in place of this folder.
  void Show(const std::string& model, int64_t download_bytes, const ModelPreview& use) const {
    try {
      use(path_, download_bytes);
    } catch (const Error& error) {
      std::string message = error.what();
      const size_t at = message.find(path_.native());
      if (at == std::string::npos) throw;
      throw Error(error.code(), message.replace(at, path_.native().size(), model));
    }
  }

 private:
  fs::path path_;
};

// One revision of a model, with its small files in the cache.
class HubModel {
 public:
  HubModel(std::string model, ModelFiles wanted, const HubOptions& options)
      : model_(std::move(model)), options_(options), cache_(options, model_) {
    if (!IsSafeFileName(options.revision)) {
      Fail(ErrorCode::kInvalidArgument, "'{}' is not a branch, tag or commit", options.revision);
    }
    std::optional<fs::path> cached = cache_.FindSnapshot(options.revision);
    const bool is_complete = cached && ShardsIn(*cached);
    if (wanted == ModelFiles::kAll && !is_complete) cached.reset();
    if (!options.offline) List(cached.has_value());
    if (!listing_) {
      if (!cached) {
        Fail(ErrorCode::kNotFound,
             "{}: is not a folder, {} has no complete copy of it, and --offline or "
             "HF_HUB_OFFLINE forbids a download",
             model_, options.cache_folder.string());
      }
      snapshot_ = *cached;
      RequireSoundLinks(model_, cache_, snapshot_, SmallFilesIn(snapshot_));
      return;
    }
    RequireConfig(model_, listing_->files);
    snapshot_ = cache_.Snapshot(listing_->commit);
    std::vector<std::string> names;
    std::ranges::copy_if(listing_->files, std::back_inserter(names), DescribesModel);
    HubDownload download(*client_, cache_, listing_->commit, names);
    download.CheckCopies();
    download.Run();
    // A newer commit without its weights must not hide an older, complete one from offline use.
    if (!is_complete) cache_.SetRevision(options.revision, listing_->commit);
  }

  const fs::path& snapshot() const { return snapshot_; }

  void FetchWeights(const ModelPreview& check) const {
    if (!listing_) {
      const auto shards = ChooseShards(model_, ListFolder(snapshot_), snapshot_);
      return RequireSoundLinks(model_, cache_, snapshot_, shards);
    }
    HubDownload download = PlanWeights();
    download.CheckCopies();
    if (check && !download.IsComplete()) {
      cache_.RequireSpace(download.MissingBytes());
      Log(LogLevel::kInfo, "checking {} by its shards' headers, before the download", model_);
      Preview(download, check);
    }
    download.Run();
    cache_.SetRevision(options_.revision, listing_->commit);
  }

  void Preview(const ModelPreview& use) const {
    if (listing_) {
      RefuseOtherContainers(model_, listing_->files);
      const auto is_shard = [](const std::string& file) { return file.ends_with(".safetensors"); };
      if (std::ranges::any_of(listing_->files, is_shard)) return Preview(PlanWeights(), use);
    }
    if (ShardsIn(snapshot_)) return use(snapshot_, 0);
    StandInFolder(snapshot_).Show(model_, MissingBytesByIndex(), use);
  }

 private:
  // With a copy to fall back on, it waits for nothing.
  void List(bool is_cached) {
    client_.emplace(model_, options_);
    try {
      listing_ = client_->List(is_cached ? Patience::kNone : Patience::kFull);
    } catch (const Error& error) {
      options_.ThrowIfStopped();
      if (!is_cached && error.code() == ErrorCode::kOverloaded) throw;
      if (!is_cached) Fail(error.code(), "{} (no local folder has that name)", error.what());
      Log(LogLevel::kWarning, "{}; using the cached copy", error.what());
    }
  }

  HubDownload PlanWeights() const {
    return {*client_, cache_, listing_->commit, ChooseShards(model_, listing_->files, snapshot_)};
  }

  void Preview(const HubDownload& download, const ModelPreview& use) const {
    const StandInFolder folder(snapshot_);
    download.WriteStandIns(folder.path());
    folder.Show(model_, download.MissingBytes(), use);
  }

  // 0 if the index does not say.
  int64_t MissingBytesByIndex() const {
    if (!fs::exists(snapshot_ / kShardIndexFile)) return 0;
    const nlohmann::json index = ReadJsonFile(snapshot_ / kShardIndexFile);
    const nlohmann::json::json_pointer total("/metadata/total_size");
    if (!index.contains(total) || !index[total].is_number_integer()) return 0;
    auto bytes = std::max<int64_t>(index[total].get<int64_t>(), 0);
    for (const std::string& shard : ChooseShards(model_, ListFolder(snapshot_), snapshot_)) {
      if (fs::exists(snapshot_ / shard)) bytes -= fs::file_size(snapshot_ / shard);
    }
    return std::max<int64_t>(bytes, 0);
  }

  std::string model_;
  const HubOptions& options_;
  HubCache cache_;
  std::optional<HubClient> client_;
  std::optional<HubRevision> listing_;  // Nothing if only the cache is used.
  fs::path snapshot_;
};

// False for a Hub id. Throws for a path that is no model, and for a name that is neither.
bool IsLocalModel(const std::string& model, ModelFiles files) {
  if (fs::is_directory(model)) {
    RequireConfig(model, ListFolder(model));
    return true;
  }
  if (fs::exists(model)) {
    if (files == ModelFiles::kWithoutWeights && model.ends_with(".json")) return true;
    RefuseOtherContainers(model, {fs::path(model).filename()});
    Fail(ErrorCode::kInvalidArgument, "{}: is a file; give the folder that holds {}", model,
         kConfigFile);
  }
  if (IsHubId(model)) return false;
  Fail(ErrorCode::kNotFound, "{}: is neither a folder nor a Hub id of the form OWNER/NAME", model);
}

[[noreturn]] void FailOnPath(const fs::filesystem_error& error) {
  Fail(ErrorCode::kInvalidArgument, "{}: {}", error.path1().string(), error.code().message());
}

}  // namespace

fs::path ResolveModel(const std::string& model, ModelFiles files, const HubOptions& options,
                      const ModelPreview& check) {
  try {
    if (IsLocalModel(model, files)) {
      if (files == ModelFiles::kAll) CheckShardsIfSnapshot(model, options);
      return model;
    }
    const HubModel on_hub(model, files, options);
    if (files == ModelFiles::kAll) on_hub.FetchWeights(check);
    return on_hub.snapshot();
  } catch (const fs::filesystem_error& error) {
    FailOnPath(error);
  }
}

void PreviewModel(const std::string& model, const HubOptions& options, const ModelPreview& use) {
  try {
    if (IsLocalModel(model, ModelFiles::kWithoutWeights)) return use(model, 0);
    HubModel(model, ModelFiles::kWithoutWeights, options).Preview(use);
  } catch (const fs::filesystem_error& error) {
    FailOnPath(error);
  }
}

}  // namespace hadal
