#include "checkpoint/hub/cache.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/hub/content_hash.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

// Of one file. The first may have gone on from a damaged start.
constexpr int kMaxDownloads = 3;
constexpr std::chrono::milliseconds kLockInterval{100};

// -1 if there is no such file.
int64_t SizeOf(const fs::path& path) {
  std::error_code error;
  return static_cast<int64_t>(fs::file_size(path, error));
}

bool IsPlainFile(const fs::path& path) { return fs::is_regular_file(fs::symlink_status(path)); }

// Changes whenever the file is written to.
std::string StampOf(const File& file) {
  struct stat status{};
  fstat(file.descriptor(), &status);
  return fmt::format("{} {}.{:09}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

HubCache::HubCache(HubOptions options, const std::string& model) : options_(std::move(options)) {
  std::string name = "models--" + model;
  name.replace(name.find('/'), 1, "--");
  folder_ = options_.cache_folder / name;
  locks_folder_ = options_.cache_folder / ".locks" / name;
}

fs::path HubCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path HubCache::StandIns(const std::string& commit) const {
  return folder_ / ".hadal" / "snapshots" / commit;
}

std::optional<fs::path> HubCache::FindSnapshot(const std::string& revision) const {
  const fs::path reference = folder_ / "refs" / revision;
  std::string commit = SizeOf(reference) > 0 ? ReadTextFile(reference) : revision;
  commit.erase(commit.find_last_not_of(" \r\n") + 1);
  std::error_code error;
  if (!IsSafeFileName(commit) || !fs::is_directory(Snapshot(commit), error)) return std::nullopt;
  return Snapshot(commit);
}

void HubCache::SetRevision(const std::string& revision, const std::string& commit) const {
  // Writing only on a change keeps a complete cache usable when it is read-only.
  if (FindSnapshot(revision) != Snapshot(commit)) WriteFile(folder_ / "refs" / revision, commit);
}

std::optional<HubFile> HubCache::DescribeLink(const std::string& commit,
                                              const std::string& name) const {
  const fs::path link = Snapshot(commit) / name;
  std::error_code no_link;
  HubFile file = {name, commit, fs::read_symlink(link, no_link).filename(), SizeOf(link)};
  if (!IsContentHash(file.hash) || file.size_bytes < 0) return std::nullopt;
  return file;
}

std::optional<fs::path> HubCache::FindCopy(const HubFile& file) const {
  // Where links cannot be made, or were not copied as links, the snapshot holds the file itself.
  const fs::path entry = Snapshot(file.commit) / file.name;
  fs::path copy = IsPlainFile(entry) ? entry : Blob(file);
  if (SizeOf(copy) != file.size_bytes) return std::nullopt;
  return copy;
}

bool HubCache::IsUnchecked(const HubFile& file) const {
  const std::optional<fs::path> copy = FindCopy(file);
  return copy && !IsRecorded(file, StampOf(File(*copy, File::Mode::kRead)));
}

bool HubCache::IsSound(const HubFile& file, const std::function<void(int64_t)>& on_read) const {
  const std::optional<fs::path> path = FindCopy(file);
  if (!path) return false;
  const File copy(*path, File::Mode::kRead);
  const std::string stamp = StampOf(copy);
  if (IsRecorded(file, stamp)) return true;
  if (const std::lock_guard lock(mutex_); damaged_.contains(file.hash + stamp)) return false;
  if (MatchesHash(copy, file, on_read)) {
    Remember(file, stamp);
    return true;
  }
  Log(LogLevel::kWarning, "the cached {} does not match its hash", file.name);
  const std::lock_guard lock(mutex_);
  damaged_.insert(file.hash + stamp);
  return false;
}

int64_t HubCache::MissingBytes(const HubFile& file) const {
  return file.size_bytes - PartialBlob::ResumableBytes(Blob(file), file.size_bytes);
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

void HubCache::Add(const HubFile& file, const std::function<void(PartialBlob&)>& complete) const {
  if (!IsSound(file)) {
    SetAside(file);
    Fetch(file, complete);
  }
  Link(file);
  PartialBlob::RemoveAbandoned(Blob(file));
}

fs::path HubCache::Blob(const HubFile& file) const { return folder_ / "blobs" / file.hash; }

fs::path HubCache::Record(const HubFile& file) const {
  return folder_ / ".hadal" / "verified" / file.hash;
}

bool HubCache::IsRecorded(const HubFile& file, const std::string& stamp) const {
  if (const std::lock_guard lock(mutex_); sound_.contains(file.hash + stamp)) return true;
  try {
    return ReadTextFile(Record(file)) == stamp;
  } catch (const Error&) {
    return false;
  }
}

void HubCache::Remember(const HubFile& file, const std::string& stamp) const {
  try {
    WriteFile(Record(file), stamp);
  } catch (const Error& error) {
    std::call_once(warned_of_records_, [&] {
      Log(LogLevel::kWarning,
          "{}; the files are hashed at each start until 'hadal download' has run with write access",
          error.what());
    });
  }
  const std::lock_guard lock(mutex_);
  sound_.insert(file.hash + stamp);
}

bool HubCache::MatchesHash(const File& copy, const HubFile& file,
                           const std::function<void(int64_t)>& on_read) const {
  return HasContentHash(copy, file.hash, [&](int64_t bytes) {
    options_.ThrowIfStopped();
    if (on_read) on_read(bytes);
  });
}

// Clears the way for a download. A damaged blob stays until that replaces it, since removing it
// could remove the one that another machine has just put there.
void HubCache::SetAside(const HubFile& file) const {
  const fs::path entry = Snapshot(file.commit) / file.name;
  // A small file that differs may be someone's edit.
  if (!file.name.ends_with(".safetensors") && !IsGgufName(file.name) &&
      fs::is_regular_file(entry)) {
    const fs::path kept = folder_ / ".hadal" / "replaced" / file.name;
    const File old(entry, File::Mode::kRead);
    WriteFile(kept, old.Read(0, std::min(old.Size(), kMaxTextFileBytes)));
    Log(LogLevel::kWarning, "replacing {} by the Hub's; the old one is kept as {}", file.name,
        kept.string());
  }
  if (IsPlainFile(entry)) fs::remove(entry);
}

void HubCache::Fetch(const HubFile& file, const std::function<void(PartialBlob&)>& complete) const {
  const File lock(locks_folder_ / (file.hash + ".lock"), File::Mode::kAppend);
  const auto is_held = [&] {
    return flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  };
  if (is_held()) Log(LogLevel::kInfo, "waiting for another download of {}", file.name);
  while (is_held()) options_.Sleep(kLockInterval);
  for (int downloads = 0; !IsSound(file); ++downloads) {
    if (downloads == kMaxDownloads) {
      Fail(ErrorCode::kInvalidArgument,
           "{}: {} downloads in a row did not match its hash {}; a proxy, a mirror or this disk "
           "may be changing it",
           file.name, downloads, file.hash);
    }
    PartialBlob partial(Blob(file), file.size_bytes);
    complete(partial);
    if (!MatchesHash(partial.file(), file)) {
      Log(LogLevel::kWarning, "the download of {} does not match its hash", file.name);
      partial.Discard();
    } else if (partial.Publish()) {
      Remember(file, StampOf(partial.file()));
    }
  }
}

void HubCache::Link(const HubFile& file) const {
  const fs::path entry = Snapshot(file.commit) / file.name;
  std::error_code error;
  if (IsPlainFile(entry) || fs::equivalent(entry, Blob(file), error)) return;
  fs::create_directories(entry.parent_path());
  // Renamed into place, so that others never find the entry missing.
  const fs::path draft = entry.parent_path() / ("." + UniqueSuffix());
  fs::create_symlink(Blob(file).lexically_relative(entry.parent_path()), draft, error);
  fs::rename(error ? Blob(file) : draft, entry);
}

}  // namespace hadal
