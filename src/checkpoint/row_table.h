// A table too large to load, of which a token reads a few rows. They come from the checkpoint's
// files through the page cache, which keeps the popular ones in whatever memory is spare.
//
// One thread at a time reads; any thread may call TakeFailure.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "base/file.h"
#include "base/tensor.h"
#include "checkpoint/row_table_files.h"

namespace hadal {

class ThreadPool;

class RowTable {
 public:
  static constexpr int kMaxWidth = 1024;
  static constexpr int32_t kZeros = -1;  // A row that is not read.

  // Touches no file.
  RowTable(RowTableFiles files, int width);
  ~RowTable();

  int width() const { return width_; }
  int64_t row_bytes() const { return value_bytes_ + scale_bytes_; }

  // Throws Error if a file cannot be opened.
  void Open();

  // Writes these rows one after the other to `out`, f32 or BF16 in host memory, a row of which
  // takes a whole number of them. One that cannot be read becomes zeros.
  void Read(std::span<const int32_t> rows, const Tensor& out) noexcept;

  // Why, if a read has failed since the previous call.
  std::optional<std::string> TakeFailure();

 private:
  void Announce(int64_t row) const;
  void ReadRow(int64_t row, float* out);
  bool ReadBytes(const File& file, const FilePlace& place, int64_t row, std::span<std::byte> out);

  RowTableFiles files_;
  int width_;
  int64_t value_bytes_;  // These two: what a row takes in each file.
  int64_t scale_bytes_;
  std::optional<File> values_, scales_;
  std::unique_ptr<ThreadPool> readers_;
  std::mutex mutex_;
  std::optional<std::string> failure_;
};

}  // namespace hadal
