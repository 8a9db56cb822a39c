#include "backend/suite/rig.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/numeric.h"
#include "checkpoint/block_formats.h"

namespace hadal::suite {
namespace {

constexpr std::byte kPoison{0xff};  // NaN in every float format, and -1 as an integer.
constexpr int64_t kGuardBytes = 1024;

// With more tokens than this, the tuned CUDA kernels multiply FP8 blocks by FP8 activations.
constexpr int kMaxTokensInBf16 = 32;

}  // namespace

Rig::Rig(Backend& backend, Role role, Trial& trial)
    : backend_(backend), role_(role), trial_(trial), random_(trial.seed) {}

int Rig::Rows(int num_tokens) const {
  return is_reference() ? std::min(num_tokens, period_) : num_tokens;
}

DType Rig::TypeOf(const TensorOptions& options) const {
  return options.f32 ? DType::kF32 : backend_.info().activation_dtype;
}

Tensor Rig::Place(DType dtype, int64_t rows, int64_t cols, const TensorOptions& options,
                  const void* contents) {
  const int64_t element = ElementBytes(dtype);
  const bool unaligned = options.layout == Layout::kUnaligned;
  int64_t stride = cols + (unaligned ? 3 : 0);
  if (options.layout == Layout::kAny) stride = RoundUp(cols, 8) + 24 * random_.Below(2);
  const int64_t lead = kGuardBytes + (unaligned ? element : 0);
  std::vector<std::byte> bytes(lead + (rows + 1) * stride * element + kGuardBytes, kPoison);
  for (int64_t row = 0; row < rows && contents != nullptr; ++row) {
    std::memcpy(&bytes[lead + row * stride * element],
                static_cast<const std::byte*>(contents) + row * cols * element, cols * element);
  }
  std::byte* start =
      buffers_.emplace_back(backend_.Allocate(bytes.size(), MemoryKind::kDevice)).get();
  backend_.Copy(start, bytes.data(), bytes.size());
  const Tensor view = {start + lead, dtype, rows, cols, stride};
  watched_.push_back({view, start, std::move(bytes), options.writable || contents == nullptr});
  return view;
}

Tensor Rig::Input(int64_t rows, int64_t cols, const TensorOptions& options) {
  Values values = {rows, cols, std::vector<float>(rows * cols)};
  const uint64_t seed = random_.Bits();
  for (int64_t row = 0; row < rows; ++row) {
    Random random(seed + row % period_);
    for (int64_t col = 0; col < cols; ++col) {
      values.data[row * cols + col] = options.deviation * random.Normal();
    }
  }
  return Input(values, options);
}

Tensor Rig::Input(const Values& values, const TensorOptions& options) {
  if (TypeOf(options) == DType::kF32) {
    return Place(DType::kF32, values.rows, values.cols, options, values.data.data());
  }
  std::vector<uint16_t> bits(values.data.size());
  std::ranges::transform(values.data, bits.begin(), FloatToBf16);
  return Place(DType::kBf16, values.rows, values.cols, options, bits.data());
}

Tensor Rig::Output(int64_t rows, int64_t cols, const TensorOptions& options) {
  return Place(TypeOf(options), rows, cols, options, nullptr);
}

Tensor Rig::IntOutput(int64_t rows, int64_t cols, Layout layout) {
  return Place(DType::kI32, rows, cols, {.layout = layout}, nullptr);
}

Tensor Rig::Ints(int64_t cols, const std::vector<int32_t>& values) {
  return Place(DType::kI32, std::ssize(values) / cols, cols,
               {.layout = Layout::kContiguous, .writable = true}, values.data());
}

void* Rig::Poisoned(size_t bytes) {
  const std::vector<std::byte> poison(std::max<size_t>(bytes, 1), kPoison);
  void* data = buffers_.emplace_back(backend_.Allocate(poison.size(), MemoryKind::kDevice)).get();
  backend_.Copy(data, poison.data(), poison.size());
  return data;
}

const float* Rig::Floats(int64_t count, float mean, float deviation) {
  std::vector<float> values(count);
  for (float& value : values) value = mean + deviation * random_.Normal();
  return Upload(values);
}

Matrix Rig::EmptyMatrix(const MatrixShape& shape) {
  buffers_.push_back(backend_.Allocate(backend_.MatrixBytes(shape), MemoryKind::kDevice));
  return {shape, buffers_.back().get()};
}

Matrix Rig::RandomMatrix(const MatrixShape& shape, float gain) {
  const Matrix matrix = EmptyMatrix(shape);
  const RandomWeights weights(shape, gain / std::sqrt(static_cast<float>(shape.cols)), random_);
  for (int group = 0; group < shape.groups; ++group) {
    backend_.LoadMatrix(matrix, group, weights.Group(group));
  }
  return matrix;
}

size_t Rig::Run(std::string label, const std::function<void()>& step, Launch launch) {
  const bool as_graph = launch == Launch::kSometimesAsGraph && ++num_runs_ % 3 == 0;
  label_ = std::move(label) + (as_graph ? " (graph)" : "");
  NoteRunningStep(backend_.info().name + ", " + label_);
  const size_t scratch_bytes = backend_.MeasureScratch(step);
  backend_.ReserveScratch(scratch_bytes);
  const std::unique_ptr<Graph> graph = as_graph ? backend_.Capture(step) : nullptr;
  if (graph) {
    graph->Launch();
  } else {
    step();
  }
  backend_.Synchronize();
  CheckWatchedMemory();
  return scratch_bytes;
}

void Rig::CheckWatchedMemory() {
  for (auto& [view, start, before, writable] : watched_) {
    std::vector<std::byte> after(before.size());
    backend_.Copy(after.data(), start, after.size());
    backend_.Synchronize();
    const int64_t lead = static_cast<std::byte*>(view.data) - start;
    const int64_t element = ElementBytes(view.dtype);
    for (int64_t row = 0; row < view.rows && writable; ++row) {
      const int64_t offset = lead + row * view.stride * element;
      std::memcpy(&before[offset], &after[offset], view.cols * element);
    }
    if (std::memcmp(before.data(), after.data(), after.size()) == 0) continue;
    const int64_t index =
        (std::ranges::mismatch(before, after).in1 - before.begin() - lead) / element;
    trial_.report(label_, {fmt::format("{} wrote to row {}, column {} of {} [{}, {}], stride {}",
                                       backend_.info().name, index / view.stride,
                                       index % view.stride, writable ? "an output" : "an input",
                                       view.rows, view.cols, view.stride)});
  }
  watched_.clear();
}

Values Rig::Read(const Tensor& tensor) {
  Values values = {tensor.rows, tensor.cols, std::vector<float>(tensor.rows * tensor.cols)};
  if (values.data.empty()) return values;
  std::vector<std::byte> bytes(((tensor.rows - 1) * tensor.stride + tensor.cols) *
                               ElementBytes(tensor.dtype));
  backend_.Copy(bytes.data(), tensor.data, bytes.size());
  backend_.Synchronize();
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t col = 0; col < tensor.cols; ++col) {
      const int64_t index = row * tensor.stride + col;
      values.data[row * tensor.cols + col] =
          tensor.dtype == DType::kI32
              ? static_cast<float>(reinterpret_cast<const int32_t*>(bytes.data())[index])
              : LoadFloat(bytes.data(), tensor.dtype, index);
    }
  }
  return values;
}

void Rig::Expect(const std::string& name, const Tensor& result, double error,
                 const std::vector<bool>& skipped_rows) {
  const Values actual = Read(result);
  const Values expected = FromReference(actual);
  if (is_reference()) return;
  Report(fmt::format("{} [{}, {}], stride {}", name, result.rows, result.cols, result.stride),
         CompareValues(actual, expected, error, skipped_rows));
}

void Rig::Report(const std::string& name, const Verdict& verdict) const {
  if (!is_reference()) trial_.report(label_ + ", " + name, verdict);
}

void Rig::Require(bool holds, const std::string& problem) const {
  if (!holds) trial_.report(backend_.info().name + ", " + label_, {problem});
}

void Rig::ExpectScratchGrows(size_t bytes) {
  if (bytes < scratch_bytes_) {
    Report("scratch", {fmt::format("{} bytes, but fewer rows take {}", bytes, scratch_bytes_)});
  }
  scratch_bytes_ = bytes;
}

double Rig::Roundings(double count) const {
  const bool bf16 = trial_.subject_info.activation_dtype == DType::kBf16;
  return std::sqrt(count) * (bf16 ? kBf16Error : kF32Error);
}

double Rig::InputError(WeightFormat format, int num_tokens) const {
  const BackendInfo& info = trial_.subject_info;
  if (info.name == "cpu")
    return format == WeightFormat::kMxfp4 || IsBlockFormat(format) ? kInt8Error : 0;
  const bool mxfp4 = format == WeightFormat::kMxfp4 || format == WeightFormat::kMxfp4Blocks;
  if (mxfp4 && num_tokens > kMaxTokensInBf16 && info.description.ends_with("FP8 kernels"))
    return kE4m3Error;
  // A GPU rounds a sub-block's scale. Where there is a minimum it rounds that too, and then the two
  // terms are each twice as large as their sum.
  if (IsBlockFormat(format)) return Roundings(blocks::TypeOf(format).has_minimums() ? 8 : 1);
  const bool tuned = info.name == "cuda" && info.description.find("portable") == std::string::npos;
  const bool fp8 = tuned && format == WeightFormat::kFp8Block && num_tokens > kMaxTokensInBf16;
  return fp8 ? kE4m3Error : 0;
}

}  // namespace hadal::suite
