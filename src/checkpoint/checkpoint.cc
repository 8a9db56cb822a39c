#include "checkpoint/checkpoint.h"

#include <array>
#include <string>
#include <utility>

#include "base/error.h"
#include "checkpoint/matrix_format.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

// What DeepSeek V4, Quark and DeepSeek V3 call a module's scales. All three are multiplied.
constexpr std::array<std::string_view, 3> kScaleSuffixes = {".scale", ".weight_scale",
                                                            ".weight_scale_inv"};

// Tensors that only a format which Hadal lacks has.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kForeignSuffixes = {{
    {".qweight", "AWQ or GPTQ"},
    {".weight_global_scale", "compressed-tensors' NVFP4"},
    {".weight_packed", "compressed-tensors' packed"},
    {".weight.absmax", "bitsandbytes"},
}};

void RefuseForeignFormat(std::string_view name) {
  for (const auto& [suffix, format] : kForeignSuffixes) {
    if (!name.ends_with(suffix)) continue;
    Fail(ErrorCode::kUnsupported,
         "{}: {} weights are not supported; use a checkpoint in BF16, F16, FP8, MXFP4 or "
         "ModelOpt's NVFP4",
         name, format);
  }
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder) {
  for (const std::string& shard : ChooseShards(folder.native(), ListFolder(folder), folder)) {
    const std::filesystem::path path = folder / shard;
    if (std::error_code error; !std::filesystem::exists(path, error)) {
      Fail(ErrorCode::kNotFound, "{}: this shard is missing; is the download complete?",
           path.string());
    }
    for (const StoredTensor& tensor : files_.emplace_back(path).tensors()) {
      RefuseForeignFormat(tensor.name);
      if (!entries_.emplace(tensor.name, Entry{&tensor}).second) {
        Fail(ErrorCode::kInvalidArgument, "{}: {} is also in an earlier shard", path.string(),
             tensor.name);
      }
    }
  }
}

bool Checkpoint::ContainsPrefix(std::string_view prefix) const {
  const auto next = entries_.lower_bound(prefix);
  return next != entries_.end() && next->first.starts_with(prefix);
}

const StoredTensor* Checkpoint::Find(std::string_view name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : found->second.tensor;
}

const StoredTensor& Checkpoint::GetTensor(std::string_view name, const Shape& shape) {
  const StoredTensor& tensor = Require(name);
  tensor.RequireShape(shape);
  return tensor;
}

const StoredTensor& Checkpoint::GetFloats(std::string_view name, const Shape& shape) {
  const StoredTensor& tensor = GetTensor(name, shape);
  tensor.RequireFloats();
  return tensor;
}

StoredMatrix Checkpoint::GetMatrix(std::string_view name, int64_t rows, int64_t cols) {
  const StoredTensor& values = Require(name);
  if (!name.ends_with(".weight")) return DetectMatrix({values}, rows, cols);
  const std::string_view module = name.substr(0, name.rfind('.'));
  return DetectMatrix({values, UseScales(module), Use(fmt::format("{}.weight_scale_2", module))},
                      rows, cols);
}

RowTableFiles Checkpoint::GetRowTable(std::string_view name, int64_t rows, int64_t cols) {
  const StoredTensor& values = GetTensor(name, {rows, cols});
  if (values.dtype != DType::kE4m3) {
    values.RequireFloats();
    return {.format = GetMatrix(name, rows, cols).format, .values = PlaceOf(values)};
  }
  const StoredTensor& scales = GetTensor(fmt::format("{}.scale", name.substr(0, name.rfind('.'))),
                                         {rows, CeilDiv(cols, kFp8SmallBlockSize)});
  if (scales.dtype != DType::kE8m0 && scales.dtype != DType::kU8) {
    Fail(ErrorCode::kUnsupported, "{}: a table's scales must be F8_E8M0, not {}", scales.name,
         DTypeName(scales.dtype));
  }
  return {WeightFormat::kFp8SmallBlock, PlaceOf(values), PlaceOf(scales)};
}

void Checkpoint::Ignore(std::string_view prefix) {
  for (auto next = entries_.lower_bound(prefix);
       next != entries_.end() && next->first.starts_with(prefix); ++next) {
    next->second.used = true;
  }
}

void Checkpoint::CheckAllUsed() const {
  std::vector<std::string_view> unused;
  for (const auto& [name, entry] : entries_) {
    // Fixed scales for an FP8 cache have no use: entries are scaled as they come, or not rounded.
    const bool for_cache = name.ends_with(".k_scale") || name.ends_with(".v_scale");
    if (!entry.used && !for_cache) unused.push_back(name);
  }
  if (unused.empty()) return;
  Fail(
      ErrorCode::kInvalidArgument,
      "{}: the model has no use for this tensor ({} in all); does config.json match these weights?",
      unused.front(), unused.size());
}

void Checkpoint::Release(const StoredMatrix& matrix) const {
  ReleaseBytes({matrix.values, static_cast<size_t>(matrix.rows * matrix.row_stride_bytes)});
  if (const int block_rows = TraitsOf(matrix.format).scale_rows; block_rows > 0) {
    const int64_t num_scales = CeilDiv(matrix.rows, block_rows) * matrix.scale_stride;
    ReleaseBytes(
        {matrix.scales, static_cast<size_t>(num_scales * ElementBytes(matrix.scale_dtype))});
  }
}

void Checkpoint::Release(const StoredTensor& tensor) const { ReleaseBytes(tensor.bytes); }

const StoredTensor* Checkpoint::Use(std::string_view name) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return nullptr;
  found->second.used = true;
  return found->second.tensor;
}

const StoredTensor& Checkpoint::Require(std::string_view name) {
  const StoredTensor* tensor = Use(name);
  if (tensor == nullptr) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: this tensor is missing; does config.json match these weights?", name);
  }
  return *tensor;
}

const StoredTensor* Checkpoint::UseScales(std::string_view module) {
  // A fixed scale for the inputs has no use: activations are scaled as they come, or not rounded.
  Use(fmt::format("{}.input_scale", module));
  for (const std::string_view suffix : kScaleSuffixes) {
    if (const StoredTensor* scales = Use(fmt::format("{}{}", module, suffix))) return scales;
  }
  return nullptr;
}

FilePlace Checkpoint::PlaceOf(const StoredTensor& tensor) const {
  for (const SafetensorsFile& file : files_) {
    if (const auto offset = file.OffsetOf(tensor.bytes.data())) return {file.path(), *offset};
  }
  Fail(ErrorCode::kInternal, "{} is in no file", tensor.name);
}

void Checkpoint::ReleaseBytes(std::span<const std::byte> bytes) const {
  for (const SafetensorsFile& file : files_) file.Release(bytes);
}

}  // namespace hadal
