#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace hadal {
namespace {

std::string LastSystemError() { return std::generic_category().message(errno); }

}  // namespace

File::File(std::filesystem::path path, Mode mode) : path_(std::move(path)) {
  std::error_code error;
  if (mode != Mode::kRead && path_.has_parent_path()) {
    std::filesystem::create_directories(path_.parent_path(), error);
    if (error) {
      Fail(ErrorCode::kInvalidArgument, "{}: cannot create its folder: {}", path_.string(),
           error.message());
    }
  }
  // Opening a pipe would wait for its other end.
  if (std::filesystem::exists(path_, error) && !std::filesystem::is_regular_file(path_, error)) {
    Fail(ErrorCode::kInvalidArgument, "{}: is not a regular file", path_.string());
  }
  int flags = O_RDONLY;
  if (mode == Mode::kAppend) flags = O_WRONLY | O_APPEND | O_CREAT;
  if (mode == Mode::kUpdate) flags = O_RDWR | O_CREAT;
  descriptor_ = open(path_.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ < 0) FailTo("open");
}

File::~File() { close(descriptor_); }

int64_t File::Size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) FailTo("measure");
  return status.st_size;
}

std::string File::Read(int64_t offset, int64_t count) const {
  std::string bytes(count, '\0');
  int64_t done = 0;
  while (done < count) {
    const ssize_t got = pread(descriptor_, bytes.data() + done, count - done, offset + done);
    if (got < 0) FailTo("read");
    if (got == 0) break;
    done += got;
  }
  bytes.resize(done);
  return bytes;
}

void File::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0) FailTo("write");
    bytes.remove_prefix(written);
  }
}

void File::Write(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0) FailTo("write");
    bytes.remove_prefix(written);
    offset += written;
  }
}

void File::Clear() {
  if (ftruncate(descriptor_, 0) != 0) FailTo("write");
}

void File::FailTo(std::string_view action) const {
  const ErrorCode code = errno == ENOENT ? ErrorCode::kNotFound : ErrorCode::kInvalidArgument;
  Fail(code, "{}: cannot {} it: {}", path_.string(), action, LastSystemError());
}

std::string ReadTextFile(const std::filesystem::path& path, int64_t max_bytes) {
  const File file(path, File::Mode::kRead);
  const int64_t size = file.Size();
  if (size > max_bytes) {
    Fail(ErrorCode::kInvalidArgument, "{}: has {} bytes, and the limit is {}", path.string(), size,
         max_bytes);
  }
  std::string text = file.Read(0, size);
  RefuseLfsPointer(path, text);
  RefuseUtf16(path, text);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

std::string UniqueSuffix() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

void WriteFile(const std::filesystem::path& path, std::string_view contents) {
  const std::string draft_path = fmt::format("{}.{}.tmp", path.string(), UniqueSuffix());
  File draft(draft_path, File::Mode::kAppend);
  draft.Append(contents);
  if (std::rename(draft_path.c_str(), path.c_str()) != 0) {
    Fail(ErrorCode::kInvalidArgument, "{}: cannot write it: {}", path.string(), LastSystemError());
  }
}

void RefuseUtf16(const std::filesystem::path& path, std::string_view contents) {
  if (contents.starts_with("\xff\xfe") || contents.starts_with("\xfe\xff")) {
    Fail(ErrorCode::kInvalidArgument, "{}: is in UTF-16; save it as UTF-8", path.string());
  }
}

void RefuseLfsPointer(const std::filesystem::path& path, std::string_view contents) {
  if (contents.starts_with("version https://git-lfs")) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: is a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder",
         path.string());
  }
}

}  // namespace hadal
