#include "checkpoint/row_table.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/numeric.h"
#include "base/thread_pool.h"

namespace hadal {
namespace {

// A task announces all its rows before it waits for the first, so the disk works on them together.
// One token's rows are one task, which wakes no thread.
constexpr int64_t kRowsPerReadTask = 32;
constexpr int kRowReaders = 8;

// Uniform, with a deviation of 1.
void MakeUpRow(int64_t row, std::span<float> out) {
  uint64_t counter = MixBits(row);
  for (float& value : out) {
    value = 1.732F * (static_cast<float>(MixBits(counter++) >> 56) - 127.5F) / 128;
  }
}

}  // namespace

RowTable::RowTable(RowTableFiles files, int width)
    : files_(std::move(files)),
      width_(width),
      value_bytes_(RowBytes(files_.format, width)),
      scale_bytes_(TraitsOf(files_.format).scale_rows > 0
                       ? CeilDiv(width, TraitsOf(files_.format).scale_cols)
                       : 0) {
  if (files_.scale_place != ScalePlace::kApart) value_bytes_ += std::exchange(scale_bytes_, 0);
  HADAL_CHECK(width <= kMaxWidth, "{} values in a row", width);
}

RowTable::~RowTable() = default;

void RowTable::Open() {
  const auto open = [](const FilePlace& place, std::optional<File>& file) {
    if (place.path.empty()) return;
    // Reading ahead would only push other rows out of the page cache.
    posix_fadvise(file.emplace(place.path, File::Mode::kRead).descriptor(), 0, 0,
                  POSIX_FADV_RANDOM);
  };
  open(files_.values, values_);
  open(files_.scales, scales_);
  readers_ = std::make_unique<ThreadPool>(values_ ? kRowReaders : 1, std::chrono::microseconds(0));
}

void RowTable::Read(std::span<const int32_t> rows, const Tensor& out) noexcept {
  const int64_t per_row = out.cols / width_;
  readers_->ParallelFor(CeilDiv(std::ssize(rows), kRowsPerReadTask), [&](int64_t task, int) {
    const int64_t first = task * kRowsPerReadTask;
    const int64_t end = std::min(first + kRowsPerReadTask, std::ssize(rows));
    for (int64_t i = first; i < end; ++i) Announce(rows[i]);
    for (int64_t i = first; i < end; ++i) {
      std::array<float, kMaxWidth> values;
      ReadRow(rows[i], values.data());
      const int64_t col = i % per_row * width_;
      if (out.dtype == DType::kF32) {
        std::copy_n(values.data(), width_, out.Row<float>(i / per_row) + col);
      } else {
        std::transform(values.data(), values.data() + width_, out.Row<uint16_t>(i / per_row) + col,
                       FloatToBf16);
      }
    }
  });
}

std::optional<std::string> RowTable::TakeFailure() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failure_, std::nullopt);
}

void RowTable::Announce(int64_t row) const {
  if (row == kZeros) return;
  if (values_) {
    posix_fadvise(values_->descriptor(), files_.values.offset + row * value_bytes_, value_bytes_,
                  POSIX_FADV_WILLNEED);
  }
  if (scales_) {
    posix_fadvise(scales_->descriptor(), files_.scales.offset + row * scale_bytes_, scale_bytes_,
                  POSIX_FADV_WILLNEED);
  }
}

void RowTable::ReadRow(int64_t row, float* out) {
  if (row == kZeros) return void(std::fill_n(out, width_, 0.0F));
  if (!values_) return MakeUpRow(row, {out, static_cast<size_t>(width_)});
  std::array<std::byte, kMaxWidth * sizeof(float)> values;
  std::array<std::byte, kMaxWidth / kFp8SmallBlockSize> scales;
  if (!ReadBytes(*values_, files_.values, row, std::span(values).first(value_bytes_)) ||
      (scales_ &&
       !ReadBytes(*scales_, files_.scales, row, std::span(scales).first(scale_bytes_)))) {
    std::fill_n(out, width_, 0.0F);
    return;
  }
  if (files_.scale_place == ScalePlace::kAfterRow) {
    std::copy(values.begin() + width_, values.begin() + value_bytes_, scales.begin());
  } else if (files_.scale_place == ScalePlace::kBeforeBlock) {
    for (int block = 0; block < width_ / kFp8SmallBlockSize; ++block) {
      const std::byte* start = values.data() + block * (kFp8SmallBlockSize + 1);
      scales[block] = *start;
      std::memmove(values.data() + block * kFp8SmallBlockSize, start + 1, kFp8SmallBlockSize);
    }
  }
  const StoredMatrix stored = {.format = files_.format,
                               .rows = 1,
                               .cols = width_,
                               .values = values.data(),
                               .scales = scales.data(),
                               .scale_dtype = DType::kE8m0};
  stored.DecodeRow(0, out);
}

bool RowTable::ReadBytes(const File& file, const FilePlace& place, int64_t row,
                         std::span<std::byte> out) {
  for (int64_t offset = place.offset + row * std::ssize(out); !out.empty();) {
    const ssize_t count = pread(file.descriptor(), out.data(), out.size(), offset);
    if (count > 0) {
      out = out.subspan(count);
      offset += count;
    } else if (count == 0 || errno != EINTR) {
      const std::string cause =
          count == 0 ? "the file has been cut short" : std::generic_category().message(errno);
      const std::lock_guard lock(mutex_);
      failure_ = fmt::format("{}: cannot read row {} of a table: {}",
                             place.path.filename().string(), row, cause);
      return false;
    }
  }
  return true;
}

}  // namespace hadal
