// Reads pieces of files past the page cache, many at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

struct io_uring;  // NOLINT(readability-identifier-naming): liburing's name.

namespace hadal {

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
  bool bypasses_cache() const { return bypasses_cache_; }

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  bool bypasses_cache_ = false;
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

  // Grows to the end of `next`, if one read of both costs less than two.
  bool Absorb(const Extent& next);
  void ReadRest();

  const DirectFile* file_;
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

  // The data lasts until the next call. Extents that lie close, and are listed in the order of
  // their file, share a read.
  void Read(std::span<Extent> extents);

  int64_t num_reads() const { return num_reads_; }

 private:
  void PlaceReads();
  void ReadTogether();
  void CloseRing();

  std::unique_ptr<io_uring> ring_;
  std::shared_ptr<std::byte> buffer_;
  int64_t buffer_bytes_ = 0;
  std::vector<Extent> reads_;
  std::vector<size_t> read_of_extent_;
  int64_t num_reads_ = 0;
};

}  // namespace hadal
