#include "backend/host/host_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "backend/blocks/units.h"
#include "base/error.h"
#include "base/numeric.h"

namespace hadal {
namespace {

struct SourceRows {
  const std::byte* data;
  int64_t stride_bytes;
  int count;
  int64_t row_bytes;
};

template <int kUnitBytes>
void Transpose(const SourceRows& source, std::byte* panel) {
  constexpr int64_t kStripBytes = 128;  // Keeps the writes in the first-level cache.
  for (int64_t first = 0; first < source.row_bytes; first += kStripBytes) {
    const int64_t end = std::min(first + kStripBytes, source.row_bytes);
    for (int row = 0; row < source.count; ++row) {
      const std::byte* from = source.data + row * source.stride_bytes;
      for (int64_t at = first; at < end; at += kUnitBytes) {
        std::memcpy(panel + at * kPanelRows + row * kUnitBytes, from + at, kUnitBytes);
      }
    }
  }
}

void CopyPanel(const SourceRows& source, PanelOrder order, int unit_bytes, std::byte* panel) {
  if (order == PanelOrder::kByColumn) {
    if (unit_bytes == 1) return Transpose<1>(source, panel);
    return unit_bytes == 2 ? Transpose<2>(source, panel) : Transpose<4>(source, panel);
  }
  for (int row = 0; row < source.count; ++row) {
    std::memcpy(panel + row * source.row_bytes, source.data + row * source.stride_bytes,
                source.row_bytes);
  }
}

// A random byte picks each element from such a table.
template <typename T>
using Choices = std::array<T, 256>;

// Calls store(out, bits) for every 8 elements, with a random byte for each.
template <typename T, typename Store>
void FillWords(std::span<std::byte> memory, uint64_t seed, ThreadPool& pool, const Store& store) {
  constexpr int64_t kWordsPerTask = 1 << 15;
  const int64_t num_words = memory.size() / sizeof(T) / 8;  // Panels make this exact.
  pool.ParallelFor(CeilDiv(num_words, kWordsPerTask), [&](int64_t task, int) {
    // Copies, since a store of bytes could change anything that the loop reads through a reference.
    T* elements = reinterpret_cast<T*>(memory.data());
    const uint64_t base = seed;
    const int64_t end = std::min(num_words, (task + 1) * kWordsPerTask);
    for (int64_t word = task * kWordsPerTask; word < end; ++word) {
      store(elements + word * 8, MixBits(base + word));
    }
  });
}

template <typename T>
void FillFrom(const Choices<T>& choices, std::span<std::byte> memory, uint64_t seed,
              ThreadPool& pool) {
  FillWords<T>(memory, seed, pool, [&](T* out, uint64_t bits) {
    for (int i = 0; i < 8; ++i) out[i] = choices[bits >> (8 * i) & 255];
  });
}

// Evenly spaced values of mean 0.
template <typename Encode>
auto UniformChoices(float deviation, Encode encode) {
  Choices<decltype(encode(0.0F))> choices;
  for (int i = 0; i < 256; ++i)
    choices[i] = encode((i - 127.5F) / 128 * std::sqrt(3.0F) * deviation);
  return choices;
}

// E8M0 has only powers of two. A mix of the two neighbours of `scale` has its mean square.
Choices<uint8_t> E8m0Choices(float scale) {
  const uint8_t upper = CeilToE8m0(std::max(scale, 0x1p-125F));
  const float ratio = scale / E8m0ToFloat(upper - 1);
  const float share_of_upper = (ratio * ratio - 1) / 3;
  Choices<uint8_t> choices;
  for (int i = 0; i < 256; ++i) choices[i] = i < share_of_upper * 256 ? upper : upper - 1;
  return choices;
}

// The mean, in a block format.
int64_t HostRowBytes(const MatrixShape& shape) {
  if (!IsBlockFormat(shape.format)) return RowBytes(shape.format, shape.cols);
  return CeilDiv(shape.cols, blocks::kUnitCols) * blocks::LayoutOf(shape.format).bytes /
         blocks::kUnitRows;
}

void FillUnits(WeightFormat format, float deviation, std::span<std::byte> memory, uint64_t seed,
               ThreadPool& pool) {
  constexpr int64_t kUnitsPerTask = 256;
  const blocks::RandomUnits random = blocks::RandomUnits::Of(format, deviation);
  const int unit_bytes = blocks::LayoutOf(format).bytes;
  const int64_t num_units = std::ssize(memory) / unit_bytes;
  pool.ParallelFor(CeilDiv(num_units, kUnitsPerTask), [&, random](int64_t task, int) {
    for (int64_t unit = task * kUnitsPerTask;
         unit < std::min(num_units, (task + 1) * kUnitsPerTask); ++unit) {
      auto* words = reinterpret_cast<uint32_t*>(&memory[unit * unit_bytes]);
      for (int at = 0; at < unit_bytes; at += 8) {
        const uint64_t bits = MixBits(seed + unit * unit_bytes + at);
        words[at / 4] = random.WordAt(at, bits);
        words[at / 4 + 1] = random.WordAt(at, bits >> 32);
      }
    }
  });
}

}  // namespace

HostMatrix::HostMatrix(const Matrix& matrix)
    : shape_(matrix.shape),
      data_(static_cast<std::byte*>(matrix.data)),
      padded_rows_(RoundUp(shape_.rows, kPanelRows)),
      row_bytes_(HostRowBytes(shape_)),
      rows_per_scale_(std::max(TraitsOf(shape_.format).scale_rows, 1)),
      scale_dtype_(shape_.format == WeightFormat::kMxfp4 ? DType::kE8m0 : DType::kF32),
      scales_offset_(shape_.groups * padded_rows_ * row_bytes_) {
  const FormatTraits& traits = TraitsOf(shape_.format);
  if (traits.scale_rows == 0 || IsBlockFormat(shape_.format)) return;
  scales_per_row_ = traits.scale_cols > 0 ? CeilDiv(shape_.cols, traits.scale_cols) : 1;
  group_scale_bytes_ =
      CeilDiv(padded_rows_, rows_per_scale_) * scales_per_row_ * ElementBytes(scale_dtype_);
}

std::byte* HostMatrix::Values(int group, int64_t row) const {
  return data_ + (group * padded_rows_ + row) * row_bytes_;
}

std::byte* HostMatrix::Scales(int group, int64_t row) const {
  return data_ + scales_offset_ + group * group_scale_bytes_ +
         row / rows_per_scale_ * scales_per_row_ * ElementBytes(scale_dtype_);
}

StoredMatrix HostMatrix::Group(int group) const {
  return {.format = shape_.format,
          .rows = shape_.rows,
          .cols = shape_.cols,
          .values = Values(group, 0),
          .row_stride_bytes = row_bytes_,
          .scales = Scales(group, 0),
          .scale_dtype = scale_dtype_,
          .scale_stride = scales_per_row_};
}

void HostMatrix::DecodeRow(int group, int row, float* out) const {
  if (!IsBlockFormat(shape_.format)) return Group(group).DecodeRow(row, out);
  const int in_strip = row % blocks::kUnitRows;
  blocks::DecodeStripRow(shape_.format, Values(group, row - in_strip), in_strip, shape_.cols, out);
}

void HostMatrix::LoadPanel(int group, int first_row, const StoredMatrix& stored,
                           PanelOrder order) const {
  HADAL_CHECK(group < shape_.groups && stored.format == shape_.format &&
                  stored.rows == shape_.rows && stored.cols == shape_.cols,
              "[{}, {}] as group {} of {} x [{}, {}]", stored.rows, stored.cols, group,
              shape_.groups, shape_.rows, shape_.cols);
  CopyIn(group, first_row, stored, 0, order);
}

void HostMatrix::LoadRows(int first_row, const StoredMatrix& rows, PanelOrder order) const {
  for (int row = first_row; row < first_row + rows.rows; row += kPanelRows) {
    CopyIn(0, row, rows, first_row, order);
  }
}

void HostMatrix::CopyIn(int group, int first_row, const StoredMatrix& stored, int stored_first,
                        PanelOrder order) const {
  const int64_t from = first_row - stored_first;
  if (IsBlockFormat(shape_.format)) {
    for (int row = 0; row < kPanelRows; row += blocks::kUnitRows) {
      blocks::PackStrip(stored, from + row, Values(group, first_row + row));
    }
    return;
  }
  const int num_rows = std::min(kPanelRows, shape_.rows - first_row);
  const bool mxfp4 = shape_.format == WeightFormat::kMxfp4;
  CopyPanel({stored.values + from * stored.row_stride_bytes, stored.row_stride_bytes, num_rows,
             row_bytes_},
            order, mxfp4 ? 4 : row_bytes_ / shape_.cols, Values(group, first_row));
  if (mxfp4) {
    CopyPanel({stored.scales + from * stored.scale_stride, stored.scale_stride, num_rows,
               scales_per_row_},
              order, 1, Scales(group, first_row));
    return;
  }
  for (int row = RoundUp(first_row, rows_per_scale_); row < first_row + num_rows;
       row += rows_per_scale_) {
    auto* scales = reinterpret_cast<float*>(Scales(group, row));
    for (int i = 0; i < scales_per_row_; ++i)
      scales[i] = stored.ScaleAt(row - stored_first, i * TraitsOf(shape_.format).scale_cols);
  }
}

void HostMatrix::Fill(uint64_t seed, float deviation, ThreadPool& pool) const {
  constexpr float kFp8Deviation = 128;
  constexpr float kE2m1Deviation = 2.926F;  // Of its 16 codes.
  const std::span values(data_, scales_offset_);
  const std::span scales(data_ + scales_offset_, shape_.groups * group_scale_bytes_);
  seed = MixBits(seed);
  switch (shape_.format) {
    case WeightFormat::kF32:
      return FillFrom(UniformChoices(deviation, [](float x) { return x; }), values, seed, pool);
    case WeightFormat::kBf16:
      return FillFrom(UniformChoices(deviation, FloatToBf16), values, seed, pool);
    case WeightFormat::kF16:
      return FillFrom(UniformChoices(deviation, FloatToF16), values, seed, pool);
    case WeightFormat::kMxfp4:
      FillWords<uint8_t>(values, seed, pool, [](uint8_t* out, uint64_t bits) {
        std::memcpy(out, &bits, sizeof(bits));
      });
      return FillFrom(E8m0Choices(deviation / kE2m1Deviation), scales, MixBits(seed), pool);
    case WeightFormat::kFp8Block:
    case WeightFormat::kFp8SmallBlock:
    case WeightFormat::kFp8Channel:
      FillFrom(UniformChoices(kFp8Deviation, FloatToE4m3), values, seed, pool);
      std::fill_n(reinterpret_cast<float*>(scales.data()), scales.size() / sizeof(float),
                  deviation / kFp8Deviation);
      return;
    default:
      FillUnits(shape_.format, deviation, values, seed, pool);
  }
}

}  // namespace hadal
