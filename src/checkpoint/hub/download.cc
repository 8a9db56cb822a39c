#include "checkpoint/hub/download.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <future>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/header.h"
#include "checkpoint/safetensors.h"

namespace hadal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxConnections = 8;
constexpr std::chrono::seconds kProgressInterval{5};

double Megabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e6; }

class Progress {
 public:
  Progress(const char* verb, int64_t total_bytes, FetchObserver observer)
      : verb_(verb), total_bytes_(total_bytes), observer_(std::move(observer)) {}

  void Add(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    done_bytes_ += bytes;
    total_bytes_ = std::max(total_bytes_, done_bytes_);  // A file may come twice.
    if (observer_) observer_({verb_, done_bytes_, total_bytes_});
    const Clock::time_point now = Clock::now();
    if (now - last_report_ < kProgressInterval || done_bytes_ <= 0) return;
    last_report_ = now;
    const double rate =
        Megabytes(done_bytes_) / std::chrono::duration<double>(now - start_).count();
    const auto seconds_left = static_cast<int64_t>(Megabytes(total_bytes_ - done_bytes_) / rate);
    Log(LogLevel::kInfo, "{} {:.0f} of {:.0f} MB at {:.1f} MB/s, {} min {} s left", verb_,
        Megabytes(done_bytes_), Megabytes(total_bytes_), rate, seconds_left / 60,
        seconds_left % 60);
  }

 private:
  std::mutex mutex_;
  const char* verb_;
  int64_t total_bytes_;
  FetchObserver observer_;
  int64_t done_bytes_ = 0;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point last_report_ = start_;
};

// After a failure no further task starts, and the failure is thrown once the others have ended.
void ForEachInParallel(size_t count, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    try {
      for (size_t i = next++; i < count; i = next++) task(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> workers(std::min(count, kMaxConnections));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
}

// One connection's worth of a file. A connection that breaks after making headway is no failure.
void DownloadMore(const HubClient& client, const HubFile& file, PartialBlob& partial,
                  Progress& progress) {
  const int64_t start = partial.size_bytes();
  try {
    client.Download(file, start, [&](int64_t offset, std::string_view bytes) {
      if (offset + std::ssize(bytes) > file.size_bytes) {
        partial.Discard();
        Fail(ErrorCode::kInvalidArgument, "{}: the Hub sent more than the {} bytes it announced",
             file.name, file.size_bytes);
      }
      bytes.remove_prefix(std::min(partial.size_bytes() - offset, std::ssize(bytes)));
      partial.Append(bytes);
      progress.Add(std::ssize(bytes));
    });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable || partial.size_bytes() == start) throw;
    Log(LogLevel::kWarning, "{}; resuming", error.what());
  }
  if (partial.size_bytes() == start) {
    Fail(ErrorCode::kUnavailable, "{}: the Hub sent only {} of {} bytes", file.name, start,
         file.size_bytes);
  }
}

// A length that cannot be right is left for the reader of the stand-in to refuse.
std::string FetchSafetensorsHeader(const HubClient& client, const HubFile& file) {
  uint64_t length = 0;
  constexpr auto kStart = static_cast<int64_t>(sizeof(length));
  if (file.size_bytes < kStart) return {};
  std::string start = client.Read(file, 0, kStart);
  std::memcpy(&length, start.data(), kStart);
  const uint64_t limit = std::min<uint64_t>(kMaxSafetensorsHeaderBytes, file.size_bytes - kStart);
  if (length == 0 || length > limit) return start;
  return start + client.Read(file, kStart, static_cast<int64_t>(length));
}

// Nothing gives its length, so ever more is read until it can be judged.
std::string FetchGgufHeader(const HubClient& client, const HubFile& file) {
  std::string start;
  for (int64_t wanted = 256 << 10; !HoldsGgufHeader(start, file.size_bytes); wanted *= 4) {
    start +=
        client.Read(file, std::ssize(start), std::min(wanted, file.size_bytes) - std::ssize(start));
  }
  return start;
}

// Others never find the file half made.
void PutInPlace(const std::filesystem::path& path,
                const std::function<void(const std::filesystem::path& draft)>& make) {
  std::filesystem::create_directories(path.parent_path());
  const std::filesystem::path draft = path.parent_path() / ("." + UniqueSuffix());
  make(draft);
  std::filesystem::rename(draft, path);
}

}  // namespace

std::vector<HubFile> FindUnsound(const HubCache& cache, const std::vector<HubFile>& files) {
  int64_t unchecked_bytes = 0;
  for (const HubFile& file : files) {
    if (cache.IsUnchecked(file)) unchecked_bytes += file.size_bytes;
  }
  if (unchecked_bytes > 0) {
    Log(LogLevel::kInfo, "checking {:.1f} MB of cached files against their hashes, once",
        Megabytes(unchecked_bytes));
  }
  Progress progress("checked", unchecked_bytes, cache.options().on_progress);
  std::vector<char> is_sound(files.size());
  ForEachInParallel(files.size(), [&](size_t i) {
    is_sound[i] = cache.IsSound(files[i], [&](int64_t bytes) { progress.Add(bytes); }) ? 1 : 0;
  });
  std::vector<HubFile> unsound;
  for (size_t i = 0; i < files.size(); ++i) {
    if (is_sound[i] == 0) unsound.push_back(files[i]);
  }
  return unsound;
}

HubDownload::HubDownload(const HubClient& client, const HubCache& cache, std::string commit,
                         const std::vector<std::string>& names)
    : client_(client), cache_(cache), commit_(std::move(commit)) {
  std::vector<HubFile> files(names.size());
  ForEachInParallel(files.size(), [&](size_t i) {
    const std::optional<HubFile> linked = cache_.DescribeLink(commit_, names[i]);
    files[i] = linked ? *linked : client_.Describe(commit_, names[i]);
  });
  for (const HubFile& file : files) (cache_.FindCopy(file) ? present_ : missing_).push_back(file);
}

void HubDownload::CheckCopies() {
  std::vector<HubFile> damaged = FindUnsound(cache_, present_);
  // The size that a damaged copy has may be wrong too.
  ForEachInParallel(damaged.size(),
                    [&](size_t i) { damaged[i] = client_.Describe(commit_, damaged[i].name); });
  for (const HubFile& file : damaged) {
    std::erase_if(present_, [&](const HubFile& other) { return other.name == file.name; });
    missing_.push_back(file);
  }
}

int64_t HubDownload::MissingBytes() const {
  int64_t bytes = 0;
  for (const HubFile& file : missing_) bytes += cache_.MissingBytes(file);
  return bytes;
}

void HubDownload::WriteStandIns(const std::filesystem::path& folder) const {
  for (const HubFile& file : present_) {
    const std::filesystem::path copy = cache_.FindCopy(file).value_or(file.name);
    PutInPlace(folder / file.name, [&](const std::filesystem::path& draft) {
      std::filesystem::create_symlink(std::filesystem::absolute(copy), draft);
    });
  }
  ForEachInParallel(missing_.size(), [&](size_t i) {
    const HubFile& file = missing_[i];
    const auto fetch = IsGgufName(file.name) ? FetchGgufHeader : FetchSafetensorsHeader;
    PutInPlace(folder / file.name, [&](const std::filesystem::path& draft) {
      WriteFile(draft, fetch(client_, file));
      std::filesystem::resize_file(draft, file.size_bytes);
    });
  });
}

void HubDownload::Run() const {
  const int64_t missing_bytes = MissingBytes();
  if (!IsComplete()) {
    cache_.RequireSpace(missing_bytes);
    Log(LogLevel::kInfo, "downloading {:.1f} MB in {} file{} to {}", Megabytes(missing_bytes),
        missing_.size(), missing_.size() == 1 ? "" : "s", cache_.Snapshot(commit_).string());
  }
  Progress progress("downloaded", missing_bytes, cache_.options().on_progress);
  for (const std::vector<HubFile>* files : {&present_, &missing_}) {
    ForEachInParallel(files->size(), [&](size_t i) {
      const HubFile& file = (*files)[i];
      cache_.Add(file, [&](PartialBlob& partial) {
        while (partial.size_bytes() < file.size_bytes) {
          client_.Retry([&] { DownloadMore(client_, file, partial, progress); });
        }
      });
    });
  }
}

}  // namespace hadal
