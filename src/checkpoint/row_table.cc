#include "checkpoint/row_table.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/numeric.h"
#include "base/portable.h"
#include "base/thread_pool.h"

namespace hadal {
namespace {

// A task's reads are all in flight together. One token's rows are one task, which wakes no thread.
constexpr int64_t kRowsPerReadTask = 32;
constexpr int kRowReaders = 8;
constexpr int64_t kTablePieceBytes = 4 << 20;
constexpr int64_t kRowCacheBytes = 256 << 20;

// Made-up rows are E4M3 from 1/2 to 2 in magnitude, with scales of 1.
constexpr std::byte kScaleOfOne{127};

void MakeUpValues(int64_t row, std::span<std::byte> values) {
  uint64_t counter = MixBits(row);
  for (size_t first = 0; first < values.size(); first += sizeof(uint64_t)) {
    const uint64_t eight = (MixBits(counter++) & 0x8f8f8f8f8f8f8f8f) | 0x3030303030303030;
    std::memcpy(&values[first], &eight, std::min(sizeof(eight), values.size() - first));
  }
}

}  // namespace

RowTable::RowTable(RowTableFiles files, int64_t rows, int width)
    : format_(files.format), scale_place_(files.scale_place), rows_(rows), width_(width) {
  HADAL_CHECK(width <= kMaxWidth, "{} values in a row", width);
  const FormatTraits& traits = TraitsOf(format_);
  planes_[kValues].place = std::move(files.values);
  planes_[kValues].row_bytes = RowBytes(format_, width);
  planes_[kScales].place = std::move(files.scales);
  planes_[kScales].row_bytes = traits.scale_rows > 0 ? CeilDiv(width, traits.scale_cols) : 0;
  if (scale_place_ != ScalePlace::kApart) {
    planes_[kValues].row_bytes += std::exchange(planes_[kScales].row_bytes, 0);
  }
}

RowTable::~RowTable() = default;

void RowTable::Open() {
  for (PlaneFile& plane : planes_) {
    if (!plane.place.path.empty()) plane.file.emplace(plane.place.path);
  }
  pool_ = std::make_unique<ThreadPool>(kRowReaders, std::chrono::microseconds(0));
  while (std::ssize(readers_) < kRowReaders) readers_.emplace_back(2 * kRowsPerReadTask);
  OpenCache();
}

void RowTable::OpenCache() {
  if (is_made_up()) return;
  const int64_t row_bytes = planes_[kValues].row_bytes + planes_[kScales].row_bytes;
  cache_.emplace(std::min(rows_, kRowCacheBytes / row_bytes), row_bytes);
}

void RowTable::KeepInMemory(Plane plane) {
  PlaneFile& kept = planes_[plane];
  if (!kept.file) return;
  kept.filler = {};
  if (plane == kValues) StopKeepingRows();
  kept.file.emplace(kept.place.path, DirectFile::Cache::kUse);
  kept.filler = std::jthread([&kept, size = std::min(rows_, rows_in_files_) *
                                            kept.row_bytes](const std::stop_token& stop) {
    std::vector<std::byte> piece(std::min(kTablePieceBytes, size));
    for (int64_t done = 0; done < size && !stop.stop_requested(); done += kTablePieceBytes) {
      // A failure is reported when a row meets it.
      if (pread(kept.file->descriptor(), piece.data(), piece.size(), kept.place.offset + done) < 0)
        return;
    }
  });
}

void RowTable::WriteStandIn(const std::filesystem::path& folder, int64_t most_bytes) {
  HADAL_CHECK(is_made_up() && scale_place_ == ScalePlace::kApart);
  format_ = WeightFormat::kFp8SmallBlock;
  planes_[kValues].row_bytes = width_;
  planes_[kScales].row_bytes = CeilDiv(width_, kFp8SmallBlockSize);
  const std::filesystem::path name = folder / ("table" + UniqueSuffix());
  File& file = stand_in_.emplace(name, File::Mode::kAppend);
  std::filesystem::remove(name);
  rows_in_files_ = std::clamp<int64_t>(most_bytes / (bytes() / rows_), 1, rows_);
  for (const Plane index : {kValues, kScales}) {
    PlaneFile& plane = planes_[index];
    plane.place = {fmt::format("/proc/self/fd/{}", file.descriptor()), file.Size()};
    const int64_t step = kTablePieceBytes / plane.row_bytes;
    for (int64_t first = 0; first < rows_in_files_; first += step) {
      const int64_t count = std::min(step, rows_in_files_ - first);
      std::vector piece(count * plane.row_bytes, kScaleOfOne);
      for (int64_t i = 0; i < count && index == kValues; ++i) {
        MakeUpValues(first + i, std::span(piece).subspan(i * width_, width_));
      }
      file.Append({reinterpret_cast<const char*>(piece.data()), piece.size()});
    }
    plane.file.emplace(plane.place.path);
  }
  fdatasync(file.descriptor());
  posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  OpenCache();
}

void RowTable::Read(std::span<const int32_t> rows, const Tensor& out) noexcept {
  std::vector<std::pair<int32_t, int32_t>> by_row(rows.size());  // With its index.
  for (int32_t i = 0; i < std::ssize(rows); ++i) by_row[i] = {rows[i], i};
  std::ranges::sort(by_row);
  std::vector<Wanted> distinct;
  std::vector<std::pair<int32_t, int32_t>> repeats;  // An index, and the one that it repeats.
  if (!keeps_rows_) cache_.reset();
  if (cache_) cache_->Begin();
  for (const auto& [row, index] : by_row) {
    if (!distinct.empty() && distinct.back().row == row) {
      repeats.emplace_back(index, distinct.back().index);
    } else {
      distinct.push_back(
          {row, index, cache_ && row != kZeros ? cache_->Place(row) : RowCache::Entry{}});
    }
  }
  // So that each task has as many reads in flight as it can.
  std::ranges::stable_partition(distinct, [](const Wanted& wanted) { return !wanted.kept.filled; });
  const int64_t count = std::ssize(distinct);
  pool_->ParallelFor(CeilDiv(count, kRowsPerReadTask), [&](int64_t task, int thread) {
    const int64_t first = task * kRowsPerReadTask;
    ReadSome(std::span(distinct).subspan(first, std::min(kRowsPerReadTask, count - first)), out,
             readers_[thread]);
  });
  if (has_failed_.exchange(false) && cache_) cache_->Clear();

  const int64_t per_row = out.cols / width_;
  const int64_t value_bytes = ElementBytes(out.dtype);
  const auto address = [&](int64_t index) {
    return static_cast<std::byte*>(out.data) +
           (index / per_row * out.stride + index % per_row * width_) * value_bytes;
  };
  for (const auto& [index, source] : repeats) {
    std::memcpy(address(index), address(source), width_ * value_bytes);
  }
}

std::optional<std::string> RowTable::TakeFailure() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failure_, std::nullopt);
}

void RowTable::ReadSome(std::span<const Wanted> some, const Tensor& out, DirectReader& reader) {
  std::vector<Extent> extents;
  int64_t bytes = 0;
  std::array<size_t, 2> next = {};  // For each plane: its next row's extent.
  for (const Plane which : {kValues, kScales}) {
    const PlaneFile& plane = planes_[which];
    next[which] = extents.size();
    for (const auto& [row, index, kept] : some) {
      if (!plane.file || row == kZeros || kept.filled) continue;
      extents.emplace_back(*plane.file, plane.place.offset + row % rows_in_files_ * plane.row_bytes,
                           plane.row_bytes);
      bytes += plane.row_bytes;
    }
  }
  reader.Read(extents);
  bytes_read_ += bytes;

  const auto take = [&](Plane which, int32_t row) -> const std::byte* {
    const Extent& extent = extents[next[which]++];
    if (!extent.failed()) return extent.data();
    has_failed_ = true;
    const std::lock_guard lock(mutex_);
    failure_ = fmt::format("{}: cannot read row {} of a table: {}",
                           planes_[which].place.path.filename().string(), row, extent.cause());
    return nullptr;
  };
  const int64_t per_row = out.cols / width_;
  const int64_t value_bytes = planes_[kValues].row_bytes;
  for (const auto& [row, index, kept] : some) {
    std::array<float, kMaxWidth> found;
    std::fill_n(found.data(), width_, 0.0F);
    if (kept.filled) {
      Decode(kept.bytes, kept.bytes + value_bytes, found.data());
    } else if (row != kZeros && is_made_up()) {
      MakeUp(row, found.data());
    } else if (row != kZeros) {
      const std::byte* values = take(kValues, row);
      const std::byte* scales = planes_[kScales].file ? take(kScales, row) : values;
      const bool is_read = values != nullptr && scales != nullptr;
      if (is_read) Decode(values, scales, found.data());
      if (is_read && kept.bytes != nullptr) {
        std::copy_n(values, value_bytes, kept.bytes);
        std::copy_n(scales, planes_[kScales].row_bytes, kept.bytes + value_bytes);
      }
    }
    const int64_t col = index % per_row * width_;
    if (out.dtype == DType::kF32) {
      std::copy_n(found.data(), width_, out.Row<float>(index / per_row) + col);
    } else {
      std::transform(found.data(), found.data() + width_, out.Row<uint16_t>(index / per_row) + col,
                     FloatToBf16);
    }
  }
}

void RowTable::MakeUp(int32_t row, float* out) const {
  std::array<std::byte, kMaxWidth> values;
  std::array<std::byte, kMaxWidth / kFp8SmallBlockSize> scales;
  MakeUpValues(row, std::span(values).first(width_));
  scales.fill(kScaleOfOne);
  Decode(values.data(), scales.data(), out);
}

void RowTable::Decode(const std::byte* values, const std::byte* scales, float* out) const {
  std::array<std::byte, kMaxWidth> block_values;
  std::array<std::byte, kMaxWidth / kFp8SmallBlockSize> block_scales;
  if (scale_place_ == ScalePlace::kAfterRow) {
    scales = values + width_;
  } else if (scale_place_ == ScalePlace::kBeforeBlock) {
    for (int block = 0; block < width_ / kFp8SmallBlockSize; ++block) {
      const std::byte* start = values + block * (kFp8SmallBlockSize + 1);
      block_scales[block] = *start;
      std::copy_n(start + 1, kFp8SmallBlockSize, &block_values[block * kFp8SmallBlockSize]);
    }
    values = block_values.data();
    scales = block_scales.data();
  }
  const StoredMatrix stored = {.format = is_made_up() ? WeightFormat::kFp8SmallBlock : format_,
                               .rows = 1,
                               .cols = width_,
                               .values = values,
                               .scales = scales,
                               .scale_dtype = DType::kE8m0};
  stored.DecodeRow(0, out);
}

}  // namespace hadal
