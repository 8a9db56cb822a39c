#include "checkpoint/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "checkpoint/stored_matrix.h"

namespace hadal {
namespace {

// A file is the header's length as a little-endian u64, the header, then the data.
constexpr int64_t kLengthBytes = sizeof(uint64_t);

// In the order of DType.
constexpr std::array<std::string_view, 9> kDTypeNames = {"F32", "BF16", "F16", "F8_E4M3", "F8_E8M0",
                                                         "I8",  "U8",   "I32", "I64"};

// The array `key` of a header entry. `where` names the file and the tensor.
std::vector<int64_t> ReadCounts(const nlohmann::json& entry, const char* key,
                                std::string_view where) {
  const auto is_count = [](const nlohmann::json& value) {
    return value.is_number_unsigned() && value.get<int64_t>() >= 0;
  };
  const auto found = entry.find(key);
  if (found == entry.end() || !found->is_array() ||
      !std::all_of(found->begin(), found->end(), is_count)) {
    Fail(ErrorCode::kInvalidArgument, "{}: '{}' must be a list of whole numbers", where, key);
  }
  return found->get<std::vector<int64_t>>();
}

DType ReadDType(const nlohmann::json& entry, std::string_view where) {
  const auto found = entry.find("dtype");
  if (found == entry.end() || !found->is_string()) {
    Fail(ErrorCode::kInvalidArgument, "{}: 'dtype' must be a string", where);
  }
  const auto& name = found->get_ref<const std::string&>();
  const auto* known = std::ranges::find(kDTypeNames, name);
  if (known == kDTypeNames.end()) {
    Fail(ErrorCode::kUnsupported, "{}: has type {:.32}; Hadal reads {}", where, name,
         fmt::join(kDTypeNames, ", "));
  }
  return static_cast<DType>(known - kDTypeNames.begin());
}

StoredTensor ReadEntry(const std::string& name, const nlohmann::json& entry,
                       std::span<const std::byte> data, std::string_view file) {
  const std::string where = fmt::format("{}: {}", file, name);
  const DType dtype = ReadDType(entry, where);
  Shape shape = ReadCounts(entry, "shape", where);
  const std::vector<int64_t> offsets = ReadCounts(entry, "data_offsets", where);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    Fail(ErrorCode::kInvalidArgument, "{}: 'data_offsets' must be a start and an end", where);
  }
  int64_t size_bytes = ElementBytes(dtype);
  bool overflows = false;
  for (const int64_t extent : shape) {
    overflows |= __builtin_mul_overflow(size_bytes, extent, &size_bytes);
  }
  if (overflows || size_bytes != offsets[1] - offsets[0]) {
    Fail(ErrorCode::kInvalidArgument, "{}: {} {} does not match its {} bytes", where,
         DTypeName(dtype), FormatShape(shape), offsets[1] - offsets[0]);
  }
  if (offsets[1] > std::ssize(data)) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: is truncated: {} ends {} bytes past the end of the file; download it again", file,
         name, offsets[1] - std::ssize(data));
  }
  return {name, dtype, std::move(shape), data.subspan(offsets[0], size_bytes)};
}

std::string ReadHeader(const File& file, const std::filesystem::path& path) {
  const std::string start = file.Read(0, 64);
  RefuseLfsPointer(path, start);
  if (start.starts_with("GGUF")) {
    Fail(ErrorCode::kUnsupported, "{}: is a GGUF file; give it itself as the model", path.string());
  }
  uint64_t header_bytes = 0;
  if (std::ssize(start) >= kLengthBytes) std::memcpy(&header_bytes, start.data(), kLengthBytes);
  if (header_bytes > kMaxSafetensorsHeaderBytes) {
    Fail(ErrorCode::kInvalidArgument, "{}: is not a safetensors file: its header claims {} bytes",
         path.string(), header_bytes);
  }
  if (kLengthBytes + static_cast<int64_t>(header_bytes) > file.Size()) {
    Fail(ErrorCode::kInvalidArgument, "{}: is truncated inside its header; download it again",
         path.string());
  }
  return file.Read(kLengthBytes, static_cast<int64_t>(header_bytes));
}

// The format allows no byte outside a tensor, and one is the mark of a download gone wrong. Leaves
// the tensors in the order of the file.
void CheckTensorsTile(std::vector<StoredTensor>& tensors, std::span<const std::byte> data,
                      std::string_view file) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.bytes.data(), tensor.bytes.size());
  });
  const std::byte* end = data.data();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::byte* start = tensors[i].bytes.data();
    if (start < end) {
      Fail(ErrorCode::kInvalidArgument, "{}: {} and {} overlap", file, tensors[i - 1].name,
           tensors[i].name);
    }
    if (start > end) {
      Fail(ErrorCode::kInvalidArgument, "{}: has a gap of {} bytes before {}; download it again",
           file, start - end, tensors[i].name);
    }
    end += tensors[i].bytes.size();
  }
  if (const int64_t rest = data.data() + data.size() - end; rest > 0) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: has {} trailing bytes after its last tensor; download it again", file, rest);
  }
}

template <typename Integer>
std::vector<int32_t> ReadIndices(const StoredTensor& tensor, int32_t limit) {
  std::vector<int32_t> indices(tensor.num_elements());
  for (size_t i = 0; i < indices.size(); ++i) {
    Integer value = 0;
    std::memcpy(&value, tensor.bytes.data() + i * sizeof(value), sizeof(value));
    if (value < 0 || value >= limit) {
      Fail(ErrorCode::kInvalidArgument, "{}: element {} is {}, expected 0 to {}", tensor.name, i,
           value, limit - 1);
    }
    indices[i] = static_cast<int32_t>(value);
  }
  return indices;
}

}  // namespace

std::string_view DTypeName(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

bool IsFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBf16 || dtype == DType::kF16;
}

std::string FormatShape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

void StoredTensor::RequireShape(const Shape& expected) const {
  if (shape != expected) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: expected shape {}, found {}; does config.json match these weights?", name,
         FormatShape(expected), FormatShape(shape));
  }
}

void StoredTensor::RequireFloats() const {
  if (!IsFloat(dtype)) {
    Fail(ErrorCode::kInvalidArgument, "{}: expected F32, BF16 or F16, found {}", name,
         DTypeName(dtype));
  }
}

std::vector<float> StoredTensor::ToFloats() const {
  RequireFloats();
  std::vector<float> values(num_elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = LoadFloat(bytes.data(), dtype, i);
  return values;
}

std::vector<int32_t> StoredTensor::ToIndices(int32_t limit) const {
  if (dtype == DType::kI64) return ReadIndices<int64_t>(*this, limit);
  if (dtype == DType::kI32) return ReadIndices<int32_t>(*this, limit);
  Fail(ErrorCode::kInvalidArgument, "{}: expected I64 or I32, found {}", name, DTypeName(dtype));
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : MappedFile(path) {
  const File file(path, File::Mode::kRead);
  const std::string text = ReadHeader(file, path);
  const nlohmann::json header = ParseJson(text, path.string() + ": the header");
  if (!header.is_object()) {
    Fail(ErrorCode::kInvalidArgument, "{}: the header is not a JSON object", path.string());
  }

  const auto data = bytes().subspan(kLengthBytes + text.size());
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors_.push_back(ReadEntry(name, entry, data, path.native()));
  }
  CheckTensorsTile(tensors_, data, path.native());
}

}  // namespace hadal
