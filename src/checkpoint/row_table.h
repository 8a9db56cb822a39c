// A table too large to load, of which a token reads a few rows. They come from the checkpoint's
// files past the page cache, unless there is memory to spare for them. The latest ones are kept.
//
// One thread at a time uses it; any thread may call StopKeepingRows, TakeFailure and bytes_read.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "base/file.h"
#include "base/tensor.h"
#include "checkpoint/direct_reader.h"
#include "checkpoint/row_cache.h"
#include "checkpoint/row_table_files.h"

namespace hadal {

class ThreadPool;

class RowTable {
 public:
  static constexpr int kMaxWidth = 1024;
  static constexpr int32_t kZeros = -1;  // A row that is not read.

  // A row takes a read in each that it has, or shares one with rows that lie near it.
  enum Plane { kValues, kScales };

  // Touches no file.
  RowTable(RowTableFiles files, int64_t rows, int width);
  ~RowTable();

  int width() const { return width_; }
  int64_t bytes(Plane plane) const { return rows_ * planes_[plane].row_bytes; }
  int64_t bytes() const { return bytes(kValues) + bytes(kScales); }
  bool is_made_up() const { return planes_[kValues].place.path.empty(); }

  // These three throw Error if a file cannot be opened or written. The other two follow Open.
  void Open();
  // From now on the plane is read through the page cache, which a thread fills with it meanwhile.
  // Ranks thus share it, and the system takes the memory back when it needs to.
  void KeepInMemory(Plane plane);
  // Gives a made-up table a file without a name, of at most this size. Rows past its end wrap
  // around.
  void WriteStandIn(const std::filesystem::path& folder, int64_t most_bytes);

  // Writes these rows one after the other to `out`, f32 or BF16 in host memory, a row of which
  // takes a whole number of them. One that cannot be read becomes zeros, and one that repeats is
  // read once.
  void Read(std::span<const int32_t> rows, const Tensor& out) noexcept;

  void StopKeepingRows() { keeps_rows_ = false; }

  // From the files. It grows during a Read.
  int64_t bytes_read() const { return bytes_read_; }

  // Why, if a read has failed since the previous call.
  std::optional<std::string> TakeFailure();

 private:
  struct PlaneFile {
    FilePlace place;
    int64_t row_bytes = 0;
    std::optional<DirectFile> file;
    std::jthread filler;
  };

  struct Wanted {
    int32_t row;
    int32_t index;  // In the output.
    RowCache::Entry kept;
  };

  void OpenCache();
  void ReadSome(std::span<const Wanted> some, const Tensor& out, DirectReader& reader);
  void MakeUp(int32_t row, float* out) const;
  // `scales` is not read if they lie among the values.
  void Decode(const std::byte* values, const std::byte* scales, float* out) const;

  WeightFormat format_;
  ScalePlace scale_place_;
  int64_t rows_;
  int64_t rows_in_files_ = INT64_MAX;
  int width_;
  std::optional<File> stand_in_;
  std::array<PlaneFile, 2> planes_;
  std::optional<RowCache> cache_;  // While the values are read from the disk.
  std::atomic<bool> keeps_rows_ = true;
  std::atomic<bool> has_failed_ = false;  // In this Read.
  std::deque<DirectReader> readers_;      // One for each of the pool's threads.
  std::unique_ptr<ThreadPool> pool_;
  std::atomic<int64_t> bytes_read_ = 0;
  std::mutex mutex_;
  std::optional<std::string> failure_;
};

}  // namespace hadal
