#include "checkpoint/hub/partial_blob.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <functional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

// Twice the time after which a silent connection is given up.
constexpr std::chrono::minutes kSilenceOfAbandonedFile{2};

std::string PartialPrefix(const fs::path& blob) { return blob.filename().string() + ".hadal-"; }

std::string PartialPrefixOfThisHost(const fs::path& blob) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}{:x}-", PartialPrefix(blob), std::hash<std::string>()(host.data()));
}

bool IsAbandoned(const fs::path& path, const fs::path& blob) {
  try {
    const File file(path, File::Mode::kRead);
    if (flock(file.descriptor(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
    return path.filename().string().starts_with(PartialPrefixOfThisHost(blob)) ||
           fs::file_time_type::clock::now() - fs::last_write_time(path) > kSilenceOfAbandonedFile;
  } catch (const std::runtime_error&) {
    return false;  // It has just been renamed, or is another user's.
  }
}

// With their sizes, the longest first.
std::vector<std::pair<int64_t, fs::path>> FindAbandoned(const fs::path& blob) {
  std::vector<std::pair<int64_t, fs::path>> found;
  const std::string prefix = PartialPrefix(blob);
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(blob.parent_path(), error)) {
    const fs::path& path = entry.path();
    if (!path.filename().string().starts_with(prefix) || access(path.c_str(), W_OK) != 0) continue;
    if (IsAbandoned(path, blob)) found.emplace_back(entry.file_size(error), path);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

fs::path ClaimPartialPath(const fs::path& blob, int64_t final_bytes) {
  fs::path own = blob.parent_path() / (PartialPrefixOfThisHost(blob) + UniqueSuffix() + ".part");
  bool has_start = false;
  for (const auto& [size, path] : FindAbandoned(blob)) {
    std::error_code error;
    if (has_start || size > final_bytes) {
      fs::remove(path, error);
    } else {
      fs::rename(path, own, error);
      has_start = !error;
    }
  }
  return own;
}

}  // namespace

PartialBlob::PartialBlob(const fs::path& blob, int64_t final_bytes)
    : blob_(blob),
      path_(ClaimPartialPath(blob, final_bytes)),
      file_(path_, File::Mode::kUpdate),
      size_bytes_(file_.Size()) {
  flock(file_.descriptor(), LOCK_EX);
}

PartialBlob::~PartialBlob() {
  if (size_bytes_ == 0) Discard();
}

int64_t PartialBlob::ResumableBytes(const fs::path& blob, int64_t final_bytes) {
  for (const auto& [size, path] : FindAbandoned(blob)) {
    if (size <= final_bytes) return std::max<int64_t>(size, 0);
  }
  return 0;
}

void PartialBlob::RemoveAbandoned(const fs::path& blob) {
  std::error_code ignored;
  for (const auto& [size, path] : FindAbandoned(blob)) fs::remove(path, ignored);
}

// By position, so that a writer that was wrongly taken for gone can only repeat the same bytes.
void PartialBlob::Append(std::string_view bytes) {
  file_.Write(size_bytes_, bytes);
  size_bytes_ += std::ssize(bytes);
}

bool PartialBlob::Publish() {
  if (fdatasync(file_.descriptor()) != 0 && errno != EINVAL) {
    const std::string reason = std::generic_category().message(errno);
    Discard();
    Fail(ErrorCode::kInvalidArgument, "{}: cannot write it: {}", blob_.string(), reason);
  }
  std::error_code error;
  fs::rename(path_, blob_, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    Fail(ErrorCode::kInvalidArgument, "{}: cannot write it: {}", blob_.string(), error.message());
  }
  return !error;
}

void PartialBlob::Discard() {
  std::error_code ignored;
  fs::remove(path_, ignored);
}

}  // namespace hadal
