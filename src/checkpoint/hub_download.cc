#include "checkpoint/hub_download.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/log.h"

namespace hadal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxConnections = 8;
constexpr int kMaxAttempts = 4;
constexpr std::chrono::seconds kProgressInterval{5};

double Megabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e6; }

class Progress {
 public:
  explicit Progress(int64_t total_bytes) : total_bytes_(total_bytes) {}

  void Add(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    done_bytes_ += bytes;
    const Clock::time_point now = Clock::now();
    if (now - last_report_ < kProgressInterval || done_bytes_ <= 0) return;
    last_report_ = now;
    const double rate =
        Megabytes(done_bytes_) / std::chrono::duration<double>(now - start_).count();
    const auto seconds_left = static_cast<int64_t>(Megabytes(total_bytes_ - done_bytes_) / rate);
    Log(LogLevel::kInfo, "downloaded {:.0f} of {:.0f} MB at {:.1f} MB/s, {} min {} s left",
        Megabytes(done_bytes_), Megabytes(total_bytes_), rate, seconds_left / 60,
        seconds_left % 60);
  }

 private:
  std::mutex mutex_;
  const int64_t total_bytes_;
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
void DownloadMore(const HubClient& client, const HubFile& file, File& partial, Progress& progress) {
  const int64_t start = partial.Size();
  int64_t size = start;
  try {
    client.Download(file, start, [&](int64_t offset, std::string_view bytes) {
      if (offset + std::ssize(bytes) > file.size_bytes) {
        partial.Clear();
        Fail(ErrorCode::kInvalidArgument, "{}: the Hub sent more than the {} bytes it announced",
             file.name, file.size_bytes);
      }
      bytes.remove_prefix(std::min(size - offset, std::ssize(bytes)));
      partial.Append(bytes);
      size += std::ssize(bytes);
      progress.Add(std::ssize(bytes));
    });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable || size == start) throw;
    Log(LogLevel::kWarning, "{}; resuming", error.what());
  }
  if (size == start) {
    Fail(ErrorCode::kUnavailable, "{}: the Hub sent only {} of {} bytes", file.name, size,
         file.size_bytes);
  }
}

}  // namespace

void Retry(std::chrono::milliseconds first_delay, const std::function<void()>& action) {
  for (int attempt = 1;; ++attempt) {
    try {
      action();
      return;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnavailable || attempt == kMaxAttempts) throw;
      Log(LogLevel::kWarning, "{}; trying again", error.what());
    }
    std::this_thread::sleep_for(first_delay * (1 << (attempt - 1)));
  }
}

void DownloadFiles(const HubClient& client, const HubCache& cache, const std::string& commit,
                   std::vector<std::string> names, std::chrono::milliseconds first_retry_delay) {
  std::erase_if(names, [&](const std::string& name) {
    return std::filesystem::exists(cache.Snapshot(commit) / name);
  });
  if (names.empty()) return;

  std::vector<HubFile> files(names.size());
  ForEachInParallel(files.size(), [&](size_t i) {
    Retry(first_retry_delay, [&] { files[i] = client.Describe(commit, names[i]); });
  });
  int64_t missing_bytes = 0;
  for (const HubFile& file : files) missing_bytes += cache.MissingBytes(file);
  cache.RequireSpace(missing_bytes);

  Log(LogLevel::kInfo, "downloading {:.1f} MB in {} file{} to {}", Megabytes(missing_bytes),
      files.size(), files.size() == 1 ? "" : "s", cache.Snapshot(commit).string());
  Progress progress(missing_bytes);
  ForEachInParallel(files.size(), [&](size_t i) {
    cache.Add(files[i], [&](File& partial) {
      while (partial.Size() < files[i].size_bytes) {
        Retry(first_retry_delay, [&] { DownloadMore(client, files[i], partial, progress); });
      }
    });
  });
}

}  // namespace hadal
