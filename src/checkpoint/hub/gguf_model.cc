#include "checkpoint/hub/gguf_model.h"

#include <algorithm>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostListedGgufs = 1 << 14;

std::vector<std::string> NamesWithin(const fs::path& folder, const GgufModel& model) {
  std::vector<std::string> names;
  for (const GgufFile* file : model.AllFiles()) {
    names.push_back(fs::absolute(file->path())
                        .lexically_normal()
                        .lexically_relative(fs::absolute(folder).lexically_normal()));
  }
  return names;
}

enum class Copies { kTrusted, kHashed };

// The headers of the chosen model's files, in a folder of stand-ins.
class GgufHeaders {
 public:
  GgufHeaders(const HubRepository& repository, const std::string& tag, Copies copies)
      : repository_(repository) {
    std::vector<std::string> listed = repository.listing->files;
    std::erase_if(listed,
                  [](const auto& name) { return !IsGgufName(name) || !IsSafeFileName(name); });
    if (std::ssize(listed) > kMostListedGgufs) {
      Fail(ErrorCode::kUnsupported, "{}: has {} GGUF files, and the limit is {}", repository.model,
           listed.size(), kMostListedGgufs);
    }
    first_part_ = ChooseGgufModel(repository.model, listed, tag);
    // Each file is empty until it is opened.
    for (const std::string& name : listed) WriteFile(folder_.path() / name, "");
    std::set<fs::path> fetched;
    const auto fetch = [&](const fs::path& path) {
      const fs::path name =
          path.lexically_normal().lexically_relative(folder_.path().lexically_normal());
      if (!fetched.insert(name).second) return;
      HubDownload download = Download({name});
      if (copies == Copies::kHashed) download.CheckCopies();
      download.WriteStandIns(folder_.path());
    };
    folder_.As(repository.model, [&] {
      names_ = NamesWithin(folder_.path(), GgufModel(folder_.path() / first_part_, fetch));
    });
    for (const std::string& name : listed) {
      if (std::ranges::count(names_, name) == 0) fs::remove(folder_.path() / name);
    }
  }

  const std::string& first_part() const { return first_part_; }
  const std::vector<std::string>& names() const { return names_; }

  HubDownload Download(const std::vector<std::string>& names) const {
    return {*repository_.client, repository_.cache, repository_.listing->commit, names};
  }

  void Show(int64_t download_bytes, const ModelPreview& use) const {
    folder_.As(repository_.model, [&] { use(folder_.path() / first_part_, download_bytes); });
  }

 private:
  const HubRepository& repository_;
  StandInFolder folder_;
  std::string first_part_;
  std::vector<std::string> names_;
};

fs::path RequireCachedGguf(const HubRepository& repository, const std::string& tag) {
  const std::optional<fs::path> first_part = FindCachedGguf(repository, tag);
  if (!first_part) Fail(ErrorCode::kNotFound, "{}: has left the cache", repository.model);
  return *first_part;
}

}  // namespace

std::optional<fs::path> FindCachedGguf(const HubRepository& repository, const std::string& tag) {
  const auto snapshot = repository.cache.FindSnapshot(repository.options.revision);
  if (!snapshot) return std::nullopt;
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(*snapshot)) {
    if (entry.is_regular_file()) names.push_back(entry.path().lexically_relative(*snapshot));
  }
  std::ranges::sort(names);
  try {
    return GgufModel(*snapshot / ChooseGgufModel(repository.model, names, tag)).main.path();
  } catch (const Error&) {
    return std::nullopt;
  }
}

void RequireSoundGguf(const HubRepository& repository, const fs::path& snapshot,
                      const fs::path& first_part) {
  const std::vector<std::string> names = NamesWithin(snapshot, GgufModel(first_part));
  repository.RequireSoundLinks(snapshot, names, names.front());
}

fs::path ResolveGguf(const HubRepository& repository, const std::string& tag, ModelFiles files,
                     const ModelPreview& check) {
  const HubCache& cache = repository.cache;
  const bool wants_weights = files == ModelFiles::kAll;
  if (!repository.listing) {
    fs::path first_part = RequireCachedGguf(repository, tag);
    const auto snapshot = cache.FindSnapshot(repository.options.revision);
    if (wants_weights && snapshot) RequireSoundGguf(repository, *snapshot, first_part);
    return first_part;
  }
  const std::string& commit = repository.listing->commit;
  const GgufHeaders headers(repository, tag, wants_weights ? Copies::kHashed : Copies::kTrusted);
  HubDownload download = headers.Download(headers.names());
  if (!wants_weights) {
    download.WriteStandIns(cache.StandIns(commit));
    return cache.StandIns(commit) / headers.first_part();
  }
  download.CheckCopies();
  if (check && !download.IsComplete()) {
    cache.RequireSpace(download.MissingBytes());
    Log(LogLevel::kInfo, "checking {} of {} by its headers, before the download",
        headers.first_part(), repository.model);
    headers.Show(download.MissingBytes(), check);
  }
  download.Run();
  cache.SetRevision(repository.options.revision, commit);
  return cache.Snapshot(commit) / headers.first_part();
}

void PreviewGguf(const HubRepository& repository, const std::string& tag, const ModelPreview& use) {
  if (!repository.listing) return use(RequireCachedGguf(repository, tag), 0);
  const GgufHeaders headers(repository, tag, Copies::kTrusted);
  headers.Show(headers.Download(headers.names()).MissingBytes(), use);
}

}  // namespace hadal
