#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>

#include "base/error.h"
#include "checkpoint/block_formats.h"

namespace hadal {
namespace {

constexpr uint32_t kFirstIkType = 133;
constexpr std::array<std::pair<uint32_t, std::string_view>, 12> kOtherGgufTypes = {{
    {9, "Q8_1"},
    {15, "Q8_K"},
    {kGgufI8, "I8"},
    {25, "I16"},
    {kGgufI32, "I32"},
    {kGgufI64, "I64"},
    {28, "F64"},
    {34, "TQ1_0"},
    {35, "TQ2_0"},
    {41, "Q1_0"},
    {42, "Q2_0"},
    {kGgufE4m3Blocks, "E4M3 in blocks"},
}};

std::string NameOfGgufType(uint32_t type) {
  if (type == kGgufE4m3) return "E4M3";
  if (const auto format = FormatOfGgufType(type)) return std::string(TraitsOf(*format).name);
  for (const auto& [number, name] : kOtherGgufTypes) {
    if (number == type) return std::string(name);
  }
  return fmt::format("{}{}", type, type >= kFirstIkType ? " (one of ik_llama.cpp's own)" : "");
}

int64_t RowBytesOf(const GgufTensor& tensor) {
  if (tensor.type == kGgufI8 || tensor.type == kGgufE4m3) return tensor.cols();
  if (tensor.type == kGgufI32) return tensor.cols() * sizeof(int32_t);
  if (tensor.type == kGgufI64) return tensor.cols() * sizeof(int64_t);
  const std::optional<WeightFormat> format = FormatOfGgufType(tensor.type);
  if (!format) {
    tensor.Refuse(
        fmt::format("has the type {}, which Hadal does not read; use another quantisation",
                    NameOfGgufType(tensor.type)));
  }
  if (const int block = GgufBlockCols(*format); tensor.cols() % block != 0) {
    tensor.Reject(fmt::format("has rows of {} values, but {} has blocks of {}", tensor.cols(),
                              TraitsOf(*format).name, block));
  }
  return RowBytes(*format, tensor.cols());
}

}  // namespace

int GgufBlockCols(WeightFormat format) {
  return IsBlockFormat(format) ? blocks::TypeOf(format).block_cols : 1;
}

StoredMatrix GgufTensor::AsMatrix() const {
  StoredMatrix matrix = {
      .rows = rows(), .cols = cols(), .values = bytes.data(), .row_stride_bytes = row_bytes};
  if (type == kGgufE4m3) {
    static constexpr float kUnscaled = 1;
    matrix.format = WeightFormat::kFp8Channel;  // With one scale for all the rows.
    matrix.scales = reinterpret_cast<const std::byte*>(&kUnscaled);
    return matrix;
  }
  const std::optional<WeightFormat> format = FormatOfGgufType(type);
  if (!format) Refuse(fmt::format("weights of type {} are not supported", NameOfGgufType(type)));
  matrix.format = *format;
  return matrix;
}

void GgufTensor::RequireIntegers() const {
  if (type == kGgufI32 || type == kGgufI64) return;
  Reject(fmt::format("expected I32 or I64, found {}", NameOfGgufType(type)));
}

std::vector<int64_t> GgufTensor::ToIntegers() const {
  RequireIntegers();
  std::vector<int64_t> numbers(rows() * cols());
  if (type == kGgufI64) {
    std::memcpy(numbers.data(), bytes.data(), bytes.size());
    return numbers;
  }
  for (size_t i = 0; i < numbers.size(); ++i) {
    int32_t number = 0;
    std::memcpy(&number, bytes.data() + i * sizeof(number), sizeof(number));
    numbers[i] = number;
  }
  return numbers;
}

void GgufTensor::Reject(std::string_view problem) const {
  Fail(ErrorCode::kInvalidArgument, "{}: {}: {}", file->path().string(), name, problem);
}

void GgufTensor::Refuse(std::string_view problem) const {
  Fail(ErrorCode::kUnsupported, "{}: {}: {}", file->path().string(), name, problem);
}

GgufFile::GgufFile(const std::filesystem::path& path)
    : MappedFile(path), header_(ParseGgufHeader(text(), path.string())) {}

std::vector<GgufTensor> GgufFile::Tensors() const {
  std::vector<GgufEntry> sorted = header_.entries;
  std::ranges::sort(sorted, {}, &GgufEntry::offset);
  const auto data = bytes().subspan(std::min<size_t>(header_.data_offset, bytes().size()));
  std::vector<GgufTensor> tensors;
  for (size_t i = 0; i < sorted.size(); ++i) {
    const GgufEntry& entry = sorted[i];
    GgufTensor& tensor =
        tensors.emplace_back(GgufTensor{this, entry.name, entry.type, entry.shape});
    tensor.row_bytes = RowBytesOf(tensor);
    uint64_t rows = 1;
    for (size_t axis = 0; axis + 1 < entry.shape.size(); ++axis) rows *= entry.shape[axis];
    if (entry.offset % header_.alignment != 0) {
      tensor.Reject(fmt::format("its offset {} is not a multiple of the alignment, {}",
                                entry.offset, header_.alignment));
    }
    const bool is_last = i + 1 == sorted.size();
    const uint64_t left = data.size() - std::min<uint64_t>(entry.offset, data.size());
    const uint64_t room = is_last ? left : sorted[i + 1].offset - entry.offset;
    // Only its extent tells the two meanings of this type apart.
    if (entry.type == kGgufE4m3 && tensor.cols() % kFp8SmallBlockSize == 0 &&
        room >= rows * tensor.row_bytes + header_.alignment) {
      tensor.type = kGgufE4m3Blocks;
      tensor.row_bytes += tensor.cols() / kFp8SmallBlockSize;
    }
    const uint64_t size = rows * tensor.row_bytes;
    if (size > left) {
      Fail(ErrorCode::kInvalidArgument,
           "{}: is truncated: {} lacks {} of its {} bytes; download it again", path().string(),
           entry.name, size - left, size);
    }
    if (size > room) tensor.Reject(fmt::format("overlaps {}", sorted[i + 1].name));
    tensor.bytes = data.subspan(entry.offset, size);
  }
  return tensors;
}

}  // namespace hadal
