#include "cache/weights_digest.h"

#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <map>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/portable.h"
#include "cache/disk/private_file.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;
using std::chrono::system_clock;

// A file is hashed in pieces, so that threads can share a large one. This is a part of the format.
constexpr int64_t kDigestPieceBytes = int64_t{256} << 20;
constexpr int64_t kDigestReadBytes = int64_t{1} << 20;
constexpr int kMostDigestThreads = 8;
// A file that is younger may be written again without its times changing.
constexpr std::chrono::seconds kCoarsestFileTime{2};

struct FileVersion {
  int64_t bytes = 0;
  system_clock::time_point changed;
  std::string name;  // Differs after any write: no call can set the time of a change back.
};

FileVersion VersionOf(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) FailWithErrno(path, "measure");
  const std::string facts = fmt::format(
      "{} {} {} {}.{} {}.{}", fs::canonical(path).native(), status.st_ino, status.st_size,
      status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  return {status.st_size, TimeOf(status.st_ctim), ToHex(Hasher().Add(facts).Finish())};
}

// Nothing if it is stopped.
std::optional<std::string> HashContents(const fs::path& path, int64_t bytes,
                                        const std::stop_token& stop) {
  const File file(path, File::Mode::kRead);
  std::vector<Digest> pieces(CeilDiv(bytes, kDigestPieceBytes));
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t piece = next++; piece < pieces.size(); piece = next++) {
      Hasher hasher;
      const int64_t first = static_cast<int64_t>(piece) * kDigestPieceBytes;
      const int64_t end = std::min(first + kDigestPieceBytes, bytes);
      for (int64_t at = first; at < end && !stop.stop_requested(); at += kDigestReadBytes) {
        hasher.Add(file.Read(at, std::min(kDigestReadBytes, end - at)));
      }
      pieces[piece] = hasher.Finish();
    }
  };
  std::vector<std::future<void>> workers(
      std::min<size_t>(std::clamp(UsableCores() / 2, 1, kMostDigestThreads), pieces.size()));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
  if (stop.stop_requested()) return std::nullopt;
  return ToHex(Hasher().Add(pieces).Finish());
}

std::string CheckOfMemoLine(const std::string& version, const std::string& digest) {
  return ToHex(Hasher().Add(version).Add(digest).Finish());
}

// From the name of a file's version to the hash of its contents.
using DigestMemo = std::map<std::string, std::string>;

DigestMemo ReadDigestMemo(const fs::path& path) {
  DigestMemo memo;
  std::ifstream lines(path);
  for (std::string version, digest, check; lines >> version >> digest >> check;) {
    if (check == CheckOfMemoLine(version, digest)) memo.emplace(version, digest);
  }
  return memo;
}

void WriteDigestMemo(const fs::path& path, const DigestMemo& memo) {
  std::string text;
  for (const auto& [version, digest] : memo) {
    text += fmt::format("{} {} {}\n", version, digest, CheckOfMemoLine(version, digest));
  }
  try {
    MakePrivateFolder(path.parent_path());
    WritePrivateFile(path, {std::as_bytes(std::span(text))}, system_clock::now());
  } catch (const Error& error) {
    Log(LogLevel::kWarning, "the next start will hash the weights again: {}", error.what());
  }
}

std::optional<Digest> HashModelFiles(const std::vector<fs::path>& files,
                                     system_clock::time_point opened, const fs::path& memo_folder,
                                     const std::stop_token& stop) {
  Hasher names;
  for (const fs::path& path : files) names.Add(fs::absolute(path).native());
  const fs::path memo_path = memo_folder / (ToHex(names.Finish()) + ".weights");
  const DigestMemo earlier = ReadDigestMemo(memo_path);
  DigestMemo memo;
  std::vector<FileVersion> versions;
  for (const fs::path& path : files) {
    const std::string& name = versions.emplace_back(VersionOf(path)).name;
    if (earlier.contains(name)) memo.emplace(name, earlier.at(name));
  }

  std::vector<std::string> digests;
  for (size_t i = 0; i < files.size(); ++i) {
    const FileVersion& version = versions[i];
    const bool is_known = memo.contains(version.name);
    const bool has_settled = system_clock::now() - version.changed > kCoarsestFileTime;
    const std::optional<std::string> digest =
        is_known ? memo.at(version.name) : HashContents(files[i], version.bytes, stop);
    if (!digest) return std::nullopt;
    // A time in the future comes from another machine's clock, and says nothing.
    const bool is_newer = version.changed > opened && version.changed <= system_clock::now();
    if (is_newer || VersionOf(files[i]).name != version.name) {
      Fail(ErrorCode::kUnavailable, "{}: changed while the model was loading", files[i].string());
    }
    digests.push_back(*digest);
    if (is_known || !has_settled) continue;
    memo.emplace(version.name, *digest);
    WriteDigestMemo(memo_path, memo);
  }
  std::ranges::sort(digests);
  Hasher all;
  for (const std::string& digest : digests) all.Add(digest);
  return all.Finish();
}

}  // namespace

WeightsDigest::WeightsDigest(std::vector<fs::path> files, system_clock::time_point opened,
                             fs::path memo_folder) {
  std::packaged_task<std::optional<Digest>(std::stop_token)> task(
      [files = std::move(files), opened,
       folder = std::move(memo_folder)](const std::stop_token& stop) -> std::optional<Digest> {
        try {
          return HashModelFiles(files, opened, folder, stop);
        } catch (const std::exception& error) {
          Log(LogLevel::kWarning, "until a restart, no page is stored, loaded or sent: {}",
              error.what());
          return std::nullopt;
        }
      });
  result_ = task.get_future();
  thread_ = std::jthread(std::move(task));
}

std::optional<Digest> WeightsDigest::Get(std::chrono::milliseconds patience) const {
  if (result_.wait_for(patience) != std::future_status::ready) return std::nullopt;
  return result_.get();
}

}  // namespace hadal
