// Files and folders that only their owner can read. Every failure is an Error that names the file.
// Any thread may call these.
#pragma once

#include <chrono>
#include <cstddef>
#include <ctime>
#include <filesystem>
#include <initializer_list>
#include <span>
#include <string_view>

#include "base/error.h"

namespace hadal {

using FileTime = std::chrono::system_clock::time_point;

// Until a file is whole, its name goes on with a dot, random digits and this.
inline constexpr std::string_view kDraftEnding = ".draft";

class DiskFull : public Error {
 public:
  using Error::Error;
};

class Descriptor {
 public:
  // Creates a file as private, and follows no link at the end of the path.
  Descriptor(const std::filesystem::path& path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

FileTime TimeOf(const timespec& time);

// Throws DiskFull, kNotFound or kUnavailable.
[[noreturn]] void FailWithErrno(const std::filesystem::path& path, std::string_view action);

// Makes it and the folders above it if they are missing. Throws if it is another user's.
void MakePrivateFolder(const std::filesystem::path& folder);

// Readers see the old contents or the new, never a part, unless the machine loses power.
void WritePrivateFile(const std::filesystem::path& path,
                      std::initializer_list<std::span<const std::byte>> parts, FileTime modified);

// Does nothing if the file is not there.
void SetModified(const std::filesystem::path& path, FileTime modified);

}  // namespace hadal
