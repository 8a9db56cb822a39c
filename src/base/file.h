// Files. Every failure is an Error that names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace hadal {

// Over ten times the largest published tokenizer or shard index.
inline constexpr int64_t kMaxTextFileBytes = int64_t{128} << 20;

inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";  // In UTF-8.

// An open regular file.
class File {
 public:
  enum class Mode {
    kRead,
    kAppend,  // Creates the file and its folders if they are missing.
    kUpdate,  // Likewise, for Read and Write.
  };

  File(std::filesystem::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  int64_t Size() const;
  // Fewer bytes come back at the end of the file.
  std::string Read(int64_t offset, int64_t count) const;
  void Append(std::string_view bytes);
  void Write(int64_t offset, std::string_view bytes);
  void Clear();

 private:
  [[noreturn]] void FailTo(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// The file without its UTF-8 byte order mark. Throws kNotFound, or kInvalidArgument if it is
// unreadable, too large or a Git LFS pointer.
std::string ReadTextFile(const std::filesystem::path& path, int64_t max_bytes = kMaxTextFileBytes);

// For the name of a file that no other thread, process or machine will choose.
std::string UniqueSuffix();

// Creates missing folders. Readers see the old contents or the new, never a part.
void WriteFile(const std::filesystem::path& path, std::string_view contents);

// Throws if `contents`, the start of `path`, opens with a byte order mark of UTF-16.
void RefuseUtf16(const std::filesystem::path& path, std::string_view contents);

// Throws if `contents` opens like the stub that a clone without Git LFS leaves in place of `path`.
void RefuseLfsPointer(const std::filesystem::path& path, std::string_view contents);

}  // namespace hadal
