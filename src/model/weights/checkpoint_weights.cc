// Weights from a folder of safetensors files.
#include <algorithm>
#include <deque>
#include <future>
#include <utility>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "model/architectures/family.h"
#include "model/weights/weight_source.h"

namespace hadal {
namespace {

// Page faults on one thread keep a disk busy with one small read at a time. So each of the next few
// groups of a matrix, such as its experts, is faulted in by a thread of its own.
constexpr int kGroupsReadAhead = 8;
constexpr int64_t kMinBytesToReadAhead = 1 << 20;

std::future<void> ReadAhead(const StoredMatrix& rows) {
  constexpr int64_t kPageBytes = 4096;
  const int64_t bytes = rows.rows * rows.row_stride_bytes;
  if (bytes < kMinBytesToReadAhead) return {};
  return std::async(std::launch::async | std::launch::deferred, [values = rows.values, bytes] {
    const volatile std::byte* pages = values;
    for (int64_t at = 0; at < bytes; at += kPageBytes) [[maybe_unused]]
      const std::byte seen = pages[at];
  });
}

class CheckpointWeights final : public WeightSource {
 public:
  CheckpointWeights(const std::filesystem::path& folder, Architecture architecture)
      : checkpoint_(folder), family_(FamilyOf(architecture)) {}

  std::optional<bool> HasPrefix(const std::string& prefix) const override {
    return checkpoint_.ContainsPrefix(StoredName(prefix));
  }

  std::vector<std::filesystem::path> Files() const override {
    std::vector<std::filesystem::path> paths;
    for (const SafetensorsFile& file : checkpoint_.files()) paths.push_back(file.path());
    return paths;
  }

  WeightFormat FormatOf(const MatrixPart& part, MatrixRole /*role*/) override {
    return Find(part).format;
  }

  void Claim(const MatrixWeight& weight) override {
    const WeightFormat format = weight.matrix.shape.format;
    for (const MatrixPart& part : weight.parts) {
      if (const WeightFormat found = Find(part).format; found != format) {
        Fail(ErrorCode::kUnsupported, "{}: is {} but {} is {}; a layer's routed experts must agree",
             part.module, TraitsOf(found).name, weight.parts.front().module, TraitsOf(format).name);
      }
    }
  }
  void Claim(const FloatWeight& weight) override { Find(weight); }
  void Claim(const IndexWeight& weight) override {
    const StoredTensor& tensor = Find(weight);
    if (tensor.dtype != DType::kI32 && tensor.dtype != DType::kI64) {
      Fail(ErrorCode::kInvalidArgument, "{}: expected I32 or I64, found {}", tensor.name,
           DTypeName(tensor.dtype));
    }
  }
  RowTableFiles ClaimRowTable(const MatrixPart& whole) override {
    return checkpoint_.GetRowTable(StoredName(whole.module + ".weight"), whole.rows, whole.cols);
  }
  void Skip(const std::string& prefix) override { checkpoint_.Ignore(StoredName(prefix)); }
  void CheckAllClaimed() const override { checkpoint_.CheckAllUsed(); }

  void Load(const MatrixWeight& weight, Backend& backend) override {
    const MatrixShape& shape = weight.matrix.shape;
    const auto rows_of = [&](int group) {
      return Find(weight.parts[group]).Rows(weight.parts[group].first_row, shape.rows);
    };
    std::deque<std::future<void>> reads;  // Dropping one waits for it.
    for (int group = 0, ahead = 0; group < shape.groups; ++group) {
      while (ahead < std::min(group + kGroupsReadAhead, shape.groups)) {
        reads.push_back(ReadAhead(rows_of(ahead++)));
      }
      const StoredMatrix rows = rows_of(group);
      backend.LoadMatrix(weight.matrix, group,
                         rows.Cols(weight.parts[group].first_col, shape.cols));
      reads.pop_front();
      checkpoint_.Release(rows);
    }
  }

  std::vector<float> Read(const FloatWeight& weight) override {
    const StoredTensor& tensor = Find(weight);
    std::vector<float> values = tensor.ToFloats();
    checkpoint_.Release(tensor);
    return values;
  }

  std::vector<int32_t> Read(const IndexWeight& weight) override {
    const StoredTensor& tensor = Find(weight);
    std::vector<int32_t> values = tensor.ToIndices(weight.limit);
    checkpoint_.Release(tensor);
    return values;
  }

  void LocateExperts(std::span<const FfnWeights> weights, const std::filesystem::path& /*folder*/,
                     ExpertStoreSpec& spec) override {
    for (const SafetensorsFile& file : checkpoint_.files()) spec.files.push_back(file.path());
    for (size_t layer = 0; layer < weights.size(); ++layer) {
      auto& sources = spec.layers[layer].sources;
      sources.resize(spec.layers[layer].num_experts());
      for (size_t group = 0; group < sources.size(); ++group) {
        std::ranges::transform(
            weights[layer], sources[group].begin(), [&](const MatrixWeight& weight) {
              const MatrixPart& part = weight.parts[group];
              const MatrixShape& shape = weight.matrix.shape;
              return InFiles(
                  Find(part).Rows(part.first_row, shape.rows).Cols(part.first_col, shape.cols));
            });
      }
    }
  }

 private:
  FileMatrix InFiles(const StoredMatrix& matrix) const {
    FileMatrix placed = {.matrix = matrix};
    placed.matrix.values = placed.matrix.scales = nullptr;
    for (int file = 0; file < std::ssize(checkpoint_.files()); ++file) {
      if (const auto offset = checkpoint_.files()[file].OffsetOf(matrix.values)) {
        placed.values_file = file;
        placed.values_offset = *offset;
      }
      if (const auto offset = checkpoint_.files()[file].OffsetOf(matrix.scales)) {
        placed.scales_file = file;
        placed.scales_offset = *offset;
      }
    }
    return placed;
  }

  std::string StoredName(std::string name) const {
    return family_.stored_name != nullptr ? family_.stored_name(checkpoint_, std::move(name))
                                          : name;
  }

  StoredMatrix Find(const MatrixPart& part) {
    return checkpoint_.GetMatrix(StoredName(part.module + ".weight"), part.rows, part.cols);
  }
  const StoredTensor& Find(const FloatWeight& weight) {
    return checkpoint_.GetFloats(StoredName(weight.name), weight.shape);
  }
  const StoredTensor& Find(const IndexWeight& weight) {
    return checkpoint_.GetTensor(StoredName(weight.name), {weight.rows, weight.cols});
  }

  Checkpoint checkpoint_;
  const Family& family_;
};

}  // namespace

std::unique_ptr<WeightSource> OpenCheckpointWeights(const std::filesystem::path& folder,
                                                    Architecture architecture) {
  if (std::error_code error; !std::filesystem::is_directory(folder, error)) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: a config has no weights; give a checkpoint's folder, or add --load-format dummy",
         folder.string());
  }
  return std::make_unique<CheckpointWeights>(folder, architecture);
}

}  // namespace hadal
