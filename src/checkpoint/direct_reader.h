// Reads pieces of files past the page cache, many at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

struct io_uring;  // NOLINT(readability-identifier-naming): liburing's name.

namespace hadal {

inline constexpr int64_t kDirectAlignment = 4096;

// Any thread may use it.
class DirectFile {
 public:
  enum class Cache { kBypass, kUse };  // Some file systems cannot bypass it.

  // Throws Error.
  explicit DirectFile(std::filesystem::path path, Cache cache = Cache::kBypass);
  ~DirectFile();
  DirectFile(const DirectFile&) = delete;
  DirectFile& operator=(const DirectFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t alignment() const { return alignment_; }

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t alignment_ = kDirectAlignment;
};

// Some bytes of a file, and the blocks that hold them.
class Extent {
 public:
  Extent(const DirectFile& file, int64_t offset, int64_t bytes);

  // These are for after the read.
  const std::byte* data() const { return blocks_ + lead_; }
  bool failed() const { return done_ < needed_; }
  std::string cause() const;

 private:
  friend class DirectReader;

  void ReadRest();

  int descriptor_;
  int64_t start_, lead_, needed_, length_;
  std::byte* blocks_ = nullptr;
  int64_t done_ = 0;
  int error_ = 0;
};

// One thread's buffer, and its ring unless the system forbids those.
class DirectReader {
 public:
  explicit DirectReader(int most_extents);
  ~DirectReader();

  // The data lasts until the next call.
  void Read(std::span<Extent> extents);

 private:
  struct alignas(kDirectAlignment) Block {
    std::array<std::byte, kDirectAlignment> bytes;
  };

  void ReadTogether(std::span<Extent> extents);
  void CloseRing();

  std::unique_ptr<io_uring> ring_;
  std::vector<Block> buffer_;
};

}  // namespace hadal
