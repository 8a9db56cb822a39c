#include "checkpoint/hub_cache.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

// -1 if there is no such file.
int64_t SizeOf(const fs::path& path) {
  std::error_code error;
  return static_cast<int64_t>(fs::file_size(path, error));
}

}  // namespace

HubCache::HubCache(const fs::path& cache_folder, const std::string& model) {
  std::string name = "models--" + model;
  name.replace(name.find('/'), 1, "--");
  folder_ = cache_folder / name;
  locks_folder_ = cache_folder / ".locks" / name;
}

fs::path HubCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

std::optional<fs::path> HubCache::FindSnapshot(const std::string& revision) const {
  const fs::path reference = folder_ / "refs" / revision;
  std::string commit = SizeOf(reference) > 0 ? ReadTextFile(reference) : revision;
  commit.erase(commit.find_last_not_of(" \r\n") + 1);
  if (!IsSafeFileName(commit) || SizeOf(Snapshot(commit) / kConfigFile) < 0) return std::nullopt;
  return Snapshot(commit);
}

void HubCache::SetRevision(const std::string& revision, const std::string& commit) const {
  // Writing only on a change keeps a complete cache usable when it is read-only.
  if (FindSnapshot(revision) != Snapshot(commit)) WriteFile(folder_ / "refs" / revision, commit);
}

int64_t HubCache::MissingBytes(const HubFile& file) const {
  if (SizeOf(Blob(file)) == file.size_bytes) return 0;
  const int64_t partial_bytes = SizeOf(PartialBlob(file));
  const bool resumes = partial_bytes > 0 && partial_bytes <= file.size_bytes;
  return file.size_bytes - (resumes ? partial_bytes : 0);
}

void HubCache::RequireSpace(int64_t bytes) const {
  fs::create_directories(folder_);
  const fs::space_info space = fs::space(folder_);
  // Some network file systems report no sizes at all.
  if (space.capacity > 0 && space.available < static_cast<uintmax_t>(bytes)) {
    Fail(ErrorCode::kOutOfMemory,
         "{}: the download needs {:.1f} GB and the disk has {:.1f} GB free; make room, or set "
         "HF_HOME to a folder on another disk",
         folder_.string(), static_cast<double>(bytes) / 1e9,
         static_cast<double>(space.available) / 1e9);
  }
}

void HubCache::Add(const HubFile& file, const std::function<void(File& partial)>& complete) const {
  const File lock(locks_folder_ / (file.etag + ".lock"), File::Mode::kAppend);
  if (flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    Log(LogLevel::kInfo, "waiting for another download of {}", file.name);
    flock(lock.descriptor(), LOCK_EX);
  }
  if (SizeOf(Blob(file)) != file.size_bytes) {
    File partial(PartialBlob(file), File::Mode::kAppend);
    if (partial.Size() > file.size_bytes) partial.Clear();
    complete(partial);
    fdatasync(partial.descriptor());
    fs::rename(PartialBlob(file), Blob(file));
  }
  const fs::path link = Snapshot(file.commit) / file.name;
  if (fs::exists(link)) return;
  fs::create_directories(link.parent_path());
  fs::remove(link);  // It may dangle.
  std::error_code no_links;
  fs::create_symlink(Blob(file).lexically_relative(link.parent_path()), link, no_links);
  if (no_links) fs::rename(Blob(file), link);
}

fs::path HubCache::Blob(const HubFile& file) const { return folder_ / "blobs" / file.etag; }

fs::path HubCache::PartialBlob(const HubFile& file) const { return Blob(file) += ".incomplete"; }

}  // namespace hadal
