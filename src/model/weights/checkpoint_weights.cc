// Weights from a folder of safetensors files.
#include <utility>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "model/architectures/family.h"
#include "model/weights/mapped_weights.h"

namespace hadal {
namespace {

class CheckpointWeights final : public MappedWeights {
 public:
  CheckpointWeights(const std::filesystem::path& folder, Architecture architecture)
      : checkpoint_(folder), family_(FamilyOf(architecture)) {}

  std::optional<bool> HasPrefix(const std::string& prefix) const override {
    return checkpoint_.ContainsPrefix(StoredName(prefix));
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

 private:
  std::vector<const MappedFile*> Mappings() const override {
    std::vector<const MappedFile*> files;
    for (const SafetensorsFile& file : checkpoint_.files()) files.push_back(&file);
    return files;
  }
  StoredMatrix RowsOf(const MatrixPart& part, int count) override {
    return Find(part).Rows(part.first_row, count);
  }
  void Release(const StoredMatrix& rows) const override { checkpoint_.Release(rows); }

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
