#include "cache/disk/private_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <system_error>

#include "base/file.h"

namespace hadal {

namespace fs = std::filesystem;

Descriptor::Descriptor(const fs::path& path, int flags)
    : descriptor_(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600)) {
  if (descriptor_ < 0) FailWithErrno(path, "open");
}

Descriptor::~Descriptor() { close(descriptor_); }

FileTime TimeOf(const timespec& time) {
  return FileTime(std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec));
}

void FailWithErrno(const fs::path& path, std::string_view action) {
  const int cause = errno;
  const std::string message = fmt::format("{}: cannot {} it: {}", path.string(), action,
                                          std::generic_category().message(cause));
  if (cause == ENOSPC || cause == EDQUOT) throw DiskFull(ErrorCode::kUnavailable, message);
  throw Error(cause == ENOENT ? ErrorCode::kNotFound : ErrorCode::kUnavailable, message);
}

void MakePrivateFolder(const fs::path& folder) {
  std::error_code error;
  const fs::path parent = folder.parent_path();
  if (!parent.empty() && parent != folder && !fs::exists(parent, error)) MakePrivateFolder(parent);
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) FailWithErrno(folder, "create");
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0) FailWithErrno(folder, "open");
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid()) {
    Fail(ErrorCode::kInvalidArgument, "{}: is not a folder of this user's", folder.string());
  }
  if ((status.st_mode & 0077) != 0 && chmod(folder.c_str(), 0700) != 0) {
    FailWithErrno(folder, "protect");
  }
}

void WritePrivateFile(const fs::path& path, std::initializer_list<std::span<const std::byte>> parts,
                      FileTime modified) {
  // Under a limit on the size of files, the write then fails and the process lives.
  sigset_t too_large;
  sigemptyset(&too_large);
  sigaddset(&too_large, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &too_large, nullptr);

  const fs::path draft = fmt::format("{}.{}{}", path.string(), UniqueSuffix(), kDraftEnding);
  try {
    {
      const Descriptor file(draft, O_WRONLY | O_CREAT | O_EXCL);
      for (std::span<const std::byte> rest : parts) {
        while (!rest.empty()) {
          const ssize_t written = write(file.get(), rest.data(), rest.size());
          if (written < 0) FailWithErrno(path, "write");
          rest = rest.subspan(written);
        }
      }
    }
    SetModified(draft, modified);
    if (std::rename(draft.c_str(), path.c_str()) != 0) FailWithErrno(path, "write");
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

void SetModified(const fs::path& path, FileTime modified) {
  const auto since = modified.time_since_epoch();
  const auto seconds = std::chrono::floor<std::chrono::seconds>(since);
  const timespec times[2] = {{.tv_nsec = UTIME_OMIT},
                             {seconds.count(), std::chrono::nanoseconds(since - seconds).count()}};
  utimensat(AT_FDCWD, path.c_str(), times, AT_SYMLINK_NOFOLLOW);
}

}  // namespace hadal
