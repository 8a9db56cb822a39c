#include "checkpoint/hub/resolve.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/gguf_model.h"
#include "checkpoint/hub/repository.h"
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

// People also name a snapshot by its path. They may have edited its small files on purpose.
void CheckWeightsIfSnapshot(const fs::path& path, HubOptions options) {
  constexpr std::string_view kPrefix = "models--";
  const bool is_gguf = !fs::is_directory(path);
  const fs::path folder = fs::canonical(is_gguf ? fs::absolute(path).parent_path() : path);
  fs::path snapshot = folder;
  while (is_gguf && snapshot.has_relative_path() &&
         snapshot.parent_path().filename() != "snapshots") {
    snapshot = snapshot.parent_path();
  }
  const fs::path top = snapshot.parent_path().parent_path();
  std::string model = top.filename();
  const size_t dashes = model.find("--", kPrefix.size());
  if (!model.starts_with(kPrefix) || dashes == std::string::npos) return;
  options.cache_folder = top.parent_path();
  const HubRepository repository(model.replace(dashes, 2, "/").substr(kPrefix.size()), options);
  if (repository.cache.Snapshot(snapshot.filename()) != snapshot) return;
  if (is_gguf) return RequireSoundGguf(repository, snapshot, folder / path.filename());
  if (const auto shards = ShardsIn(snapshot)) repository.RequireSoundLinks(snapshot, *shards);
}

// One revision of a model in safetensors, with its small files in the cache.
class HubModel {
 public:
  // `cached` is the snapshot that the revision named before, if that has a config.
  HubModel(const HubRepository& repository, const std::optional<fs::path>& cached)
      : repository_(repository),
        model_(repository.model),
        cache_(repository.cache),
        listing_(repository.listing) {
    if (!listing_) {
      snapshot_ = cached.value_or("");
      repository.RequireSoundLinks(snapshot_, SmallFilesIn(snapshot_));
      return;
    }
    const bool is_complete = cached && ShardsIn(*cached);
    RequireConfig(model_, listing_->files);
    snapshot_ = cache_.Snapshot(listing_->commit);
    std::vector<std::string> names;
    std::ranges::copy_if(listing_->files, std::back_inserter(names), DescribesModel);
    HubDownload download(*repository.client, cache_, listing_->commit, names);
    download.CheckCopies();
    download.Run();
    // A newer commit without its weights must not hide an older, complete one from offline use.
    if (!is_complete) cache_.SetRevision(repository.options.revision, listing_->commit);
  }

  const fs::path& snapshot() const { return snapshot_; }

  void FetchWeights(const ModelPreview& check) const {
    if (!listing_) {
      const auto shards = ChooseShards(model_, ListFolder(snapshot_), snapshot_);
      return repository_.RequireSoundLinks(snapshot_, shards);
    }
    HubDownload download = PlanWeights();
    download.CheckCopies();
    if (check && !download.IsComplete()) {
      cache_.RequireSpace(download.MissingBytes());
      Log(LogLevel::kInfo, "checking {} by its shards' headers, before the download", model_);
      Preview(download, check);
    }
    download.Run();
    cache_.SetRevision(repository_.options.revision, listing_->commit);
  }

  void Preview(const ModelPreview& use) const {
    if (listing_) {
      RefuseOtherContainers(model_, listing_->files);
      const auto is_shard = [](const std::string& file) { return file.ends_with(".safetensors"); };
      if (std::ranges::any_of(listing_->files, is_shard)) return Preview(PlanWeights(), use);
    }
    if (ShardsIn(snapshot_)) return use(snapshot_, 0);
    Show(StandInFolder(), MissingBytesByIndex(), use);
  }

 private:
  HubDownload PlanWeights() const {
    return {*repository_.client, cache_, listing_->commit,
            ChooseShards(model_, listing_->files, snapshot_)};
  }

  void Preview(const HubDownload& download, const ModelPreview& use) const {
    const StandInFolder folder;
    download.WriteStandIns(folder.path());
    Show(folder, download.MissingBytes(), use);
  }

  // Adds links to the small files first.
  void Show(const StandInFolder& folder, int64_t download_bytes, const ModelPreview& use) const {
    for (const std::string& name : SmallFilesIn(snapshot_)) {
      fs::create_directories((folder.path() / name).parent_path());
      fs::create_symlink(fs::absolute(snapshot_ / name), folder.path() / name);
    }
    folder.As(model_, [&] { use(folder.path(), download_bytes); });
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

  const HubRepository& repository_;
  const std::string& model_;
  const HubCache& cache_;
  const std::optional<HubRevision>& listing_;
  fs::path snapshot_;
};

// OWNER/NAME[:TAG], listed unless only the cache is used, and which of the two formats it means.
struct HubSource {
  HubSource(const std::string& id, ModelFiles wanted, const HubOptions& options)
      : repository(id.substr(0, id.find(':')), options),
        tag(id.substr(std::min(repository.model.size() + 1, id.size()))),
        cached(repository.cache.FindSnapshot(options.revision)) {
    if (cached && (!tag.empty() || !fs::exists(*cached / kConfigFile))) cached.reset();
    const bool is_complete = cached && ShardsIn(*cached);
    const bool has_gguf = !is_complete && FindCachedGguf(repository, tag);
    repository.List(has_gguf || (wanted == ModelFiles::kAll ? is_complete : cached.has_value()));
    const std::optional<HubRevision>& listing = repository.listing;
    is_gguf = !listing ? has_gguf
                       : !tag.empty() || (!HasSafetensors(listing->files) &&
                                          std::ranges::any_of(listing->files, IsGgufName));
  }

  HubRepository repository;
  std::string tag;
  std::optional<fs::path> cached;  // Of safetensors.
  bool is_gguf = false;
};

// Nothing for a Hub id. Throws for a path that is no model, and for a name that is neither.
std::optional<fs::path> FindLocalModel(const std::string& model, ModelFiles files) {
  if (fs::exists(model)) {
    if (std::optional<fs::path> first_part = FindGguf(model)) return first_part;
    if (fs::is_directory(model)) {
      RequireConfig(model, ListFolder(model));
      return model;
    }
    if (files == ModelFiles::kWithoutWeights && model.ends_with(".json")) return model;
    RefuseOtherContainers(model, {fs::path(model).filename()});
    Fail(ErrorCode::kInvalidArgument, "{}: is a file, but not GGUF; give the folder that holds {}",
         model, kConfigFile);
  }
  const std::string id = model.substr(0, model.find(':'));
  if (IsGgufName(id)) Fail(ErrorCode::kNotFound, "{}: there is no such file", model);
  if (IsHubId(id)) return std::nullopt;
  Fail(ErrorCode::kNotFound,
       "{}: is neither a folder nor a Hub id of the form OWNER/NAME or OWNER/NAME:TAG", model);
}

[[noreturn]] void FailOnPath(const fs::filesystem_error& error) {
  Fail(ErrorCode::kInvalidArgument, "{}: {}", error.path1().string(), error.code().message());
}

}  // namespace

fs::path ResolveModel(const std::string& model, ModelFiles files, const HubOptions& options,
                      const ModelPreview& check,
                      const std::function<void(const fs::path&)>& check_config) {
  try {
    if (const std::optional<fs::path> local = FindLocalModel(model, files)) {
      if (check_config) check_config(*local);
      if (files == ModelFiles::kAll) CheckWeightsIfSnapshot(*local, options);
      return *local;
    }
    const HubSource source(model, files, options);
    if (source.is_gguf) return ResolveGguf(source.repository, source.tag, files, check);
    const HubModel on_hub(source.repository, source.cached);
    if (check_config) check_config(on_hub.snapshot());
    if (files == ModelFiles::kAll) on_hub.FetchWeights(check);
    return on_hub.snapshot();
  } catch (const fs::filesystem_error& error) {
    FailOnPath(error);
  }
}

void PreviewModel(const std::string& model, const HubOptions& options, const ModelPreview& use) {
  try {
    constexpr ModelFiles kFiles = ModelFiles::kWithoutWeights;
    if (const std::optional<fs::path> local = FindLocalModel(model, kFiles)) return use(*local, 0);
    const HubSource source(model, kFiles, options);
    if (source.is_gguf) return PreviewGguf(source.repository, source.tag, use);
    HubModel(source.repository, source.cached).Preview(use);
  } catch (const fs::filesystem_error& error) {
    FailOnPath(error);
  }
}

}  // namespace hadal
