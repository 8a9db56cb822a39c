// Weights from the files of a GGUF model.
#include <algorithm>
#include <charconv>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "model/gguf/engram_tables.h"
#include "model/gguf/rearranged.h"
#include "model/gguf/tensor_names.h"
#include "model/weights/mapped_weights.h"

namespace hadal {
namespace {

using Form = GgufWeight::Form;

// Writers differ in whether they keep the outer dimensions apart.
void RequireRows(const GgufTensor& tensor, const Shape& shape) {
  const int64_t rows = std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
  if (tensor.cols() == shape.back() && tensor.rows() == rows) return;
  tensor.Reject(fmt::format("expected shape {} by the file's keys, found {}", FormatShape(shape),
                            FormatShape(tensor.shape)));
}

// The whole tensor, with the scale of one of its `count` matrices.
StoredMatrix Scaled(const GgufWeight& weight, int index = 0, int count = 1) {
  StoredMatrix matrix = weight.tensor->AsMatrix();
  if (weight.scale == nullptr) return matrix;
  const StoredMatrix scales = weight.scale->AsMatrix();
  if (scales.format != WeightFormat::kF32 || scales.rows * scales.cols != count) {
    weight.scale->Refuse(fmt::format("expected F32 of shape [{}]", count));
  }
  if (matrix.format == WeightFormat::kFp8Channel) {
    matrix.scales = scales.values + index * sizeof(float);
  } else if (matrix.format == WeightFormat::kNvfp4Blocks) {
    matrix.tensor_scale = LoadFloat(scales.values, DType::kF32, index);
  } else {
    weight.scale->Refuse("only NVFP4 and E4M3 weights may have a scale");
  }
  return matrix;
}

class GgufWeightSource final : public MappedWeights {
 public:
  GgufWeightSource(std::shared_ptr<const GgufModel> model, const ModelConfig& config)
      : model_(std::move(model)),
        config_(config),
        weights_(NameGgufTensors(*model_, config.architecture)) {
    for (const GgufFile* file : model_->AllFiles()) files_.push_back(file);
    CheckEngramHash(model_->main, config_.v41.engram, /*reads_tensors=*/false);
  }

  std::optional<bool> HasPrefix(const std::string& prefix) const override {
    if (prefix == kTokenClassesTensor) return true;
    const auto next = weights_.lower_bound(prefix);
    return next != weights_.end() && next->first.starts_with(prefix);
  }

  WeightFormat FormatOf(const MatrixPart& part, MatrixRole /*role*/) override {
    const Found found = Find(part);
    return IsWidened(*found.weight, part) ? WeightFormat::kF32 : found.matrix.format;
  }

  void Claim(const MatrixWeight& weight) override {
    for (const MatrixPart& part : weight.parts) Find(part);
  }
  void Claim(const FloatWeight& weight) override { Find(weight); }
  void Claim(const IndexWeight& weight) override {
    if (weight.name != kTokenClassesTensor) Find(weight).RequireIntegers();
  }
  RowTableFiles ClaimRowTable(const MatrixPart& whole) override {
    const std::string_view module = whole.module;
    int layer = 0;
    std::from_chars(module.begin() + module.find('.') + 1, module.end(), layer);
    return LocateEngramTable(model_->main, config_.v41.engram, layer);
  }

  void Skip(const std::string& prefix) override {
    for (auto next = weights_.lower_bound(prefix);
         next != weights_.end() && next->first.starts_with(prefix); ++next) {
      next->second.used = true;
    }
  }

  void CheckAllClaimed() const override {
    for (const auto& [key, weight] : weights_) {
      if (!weight.used) weight.tensor->Reject("the model has no use for this tensor");
    }
  }

  void Load(const MatrixWeight& weight, Backend& backend) override {
    const GgufWeight& stored = *Find(weight.parts.front()).weight;
    const bool is_paired = stored.form == Form::kPairedRows;
    if (!is_paired && !IsWidened(stored, weight.parts.front())) {
      return MappedWeights::Load(weight, backend);
    }
    const MatrixShape& shape = weight.matrix.shape;
    for (int group = 0; group < shape.groups; ++group) {
      const MatrixPart& part = weight.parts[group];
      const RearrangedMatrix rows = is_paired ? Unpaired(RowsOf(part, shape.rows), config_.head_dim)
                                              : WidenedRows(part, shape.rows);
      backend.LoadMatrix(weight.matrix, group, rows.matrix.Cols(part.first_col, shape.cols));
    }
    stored.tensor->file->Release(stored.tensor->bytes);
  }

  std::vector<float> Read(const FloatWeight& weight) override {
    const GgufWeight& stored = Find(weight);
    std::vector<float> values(weight.num_elements(), 1);
    if (stored.form == Form::kOnes) return values;
    const StoredMatrix matrix = Scaled(stored);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      matrix.DecodeRow(row, values.data() + row * matrix.cols);
    }
    Release(matrix);
    if (stored.form != Form::kPairedRows) return values;
    std::vector<float> biases(values.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      biases[i] = values[PairedRow(i, config_.head_dim)];
    }
    return biases;
  }

  std::vector<int32_t> Read(const IndexWeight& weight) override {
    if (weight.name == kTokenClassesTensor) {
      CheckEngramHash(model_->main, config_.v41.engram, /*reads_tensors=*/true);
      return ReadEngramClasses(model_->main, config_.v41.engram, config_.vocab_size);
    }
    const GgufTensor& tensor = Find(weight);
    const std::vector<int64_t> values = tensor.ToIntegers();
    if (const auto [least, most] = std::ranges::minmax(values); least < 0 || most >= weight.limit) {
      tensor.Reject(fmt::format("expected values from 0 to {}, found {}", weight.limit - 1,
                                least < 0 ? least : most));
    }
    return {values.begin(), values.end()};
  }

 private:
  // The stored rows in which a part begins at `first_row`.
  struct Found {
    const GgufWeight* weight;
    StoredMatrix matrix;
    int64_t first_row;
  };

  std::vector<const MappedFile*> Mappings() const override { return files_; }

  StoredMatrix RowsOf(const MatrixPart& part, int count) override {
    const Found found = Find(part);
    const StoredMatrix rows = found.matrix.Rows(found.first_row, count);
    return rows.Cols(found.weight->form == Form::kRightHalf ? part.cols : 0, part.cols);
  }

  void Release(const StoredMatrix& rows) const override {
    for (const MappedFile* file : files_) {
      file->Release({rows.values, static_cast<size_t>(rows.ValueExtent())});
    }
  }

  // Where the layers may cut a matrix inside a block.
  static bool IsWidened(const GgufWeight& weight, const MatrixPart& part) {
    const int block = GgufBlockCols(weight.tensor->AsMatrix().format);
    return block > 1 && (part.module.ends_with("confidence_head.proj") || part.cols % block != 0);
  }

  RearrangedMatrix WidenedRows(const MatrixPart& part, int count) {
    const Found found = Find(part);
    RearrangedMatrix rows = Widened(found.matrix.Rows(found.first_row, count));
    if (found.weight->form == Form::kRightHalf)
      rows.matrix = rows.matrix.Cols(part.cols, part.cols);
    return rows;
  }

  GgufWeight& Use(const std::string& name) {
    const std::string key = GgufWeightKey(name);
    const auto found = weights_.find(key);
    if (found == weights_.end()) {
      const bool of_tower = name.starts_with("vision.") || name.starts_with("aligner.");
      const GgufSet& set = name.starts_with("mtp.") && model_->drafter ? *model_->drafter
                           : of_tower && model_->vision                ? *model_->vision
                                                                       : model_->main;
      set.keys().Reject(GgufNameOf(key, config_.architecture), "this tensor is missing");
    }
    found->second.used = true;
    return found->second;
  }

  Found FindExpert(const MatrixPart& part, size_t number_at) {
    std::string name = part.module;
    int expert = 0;
    const char* number = name.data() + number_at;
    const char* end = std::from_chars(number, name.data() + name.size(), expert).ptr;
    const GgufWeight& weight = Use(name.replace(number_at, end - number, kAnyExpert));
    const bool of_backbone = model_->main.Find(weight.tensor->name) == weight.tensor;
    const MoeConfig& moe = of_backbone ? config_.moe : config_.drafter_moe;
    const bool is_fused = weight.form == Form::kFusedGates || weight.form == Form::kFusedUps;
    const int64_t rows = is_fused ? 2 * part.rows : part.rows;
    RequireRows(*weight.tensor, {moe.n_routed_experts, rows, part.cols});
    return {&weight, Scaled(weight, expert, moe.n_routed_experts),
            expert * rows + (weight.form == Form::kFusedUps ? part.rows : 0) + part.first_row};
  }

  Found Find(const MatrixPart& part) {
    constexpr std::string_view kExperts = ".experts.";
    if (const size_t at = part.module.find(kExperts); at != std::string::npos) {
      return FindExpert(part, at + kExperts.size());
    }
    const GgufWeight& weight = Use(part.module);
    if (weight.form == Form::kTwoHalves) {
      const int64_t half = part.rows / 2;
      const GgufTensor& tensor = part.first_row < half ? *weight.tensor : *weight.second;
      RequireRows(tensor, {half, part.cols});
      return {&weight, tensor.AsMatrix(), part.first_row % half};
    } else {
      const bool is_half = weight.form == Form::kLeftHalf || weight.form == Form::kRightHalf;
      RequireRows(*weight.tensor, {part.rows, is_half ? 2 * part.cols : part.cols});
    }
    return {&weight, Scaled(weight), part.first_row};
  }

  const GgufWeight& Find(const FloatWeight& weight) {
    const GgufWeight& stored = Use(weight.name);
    const GgufTensor& tensor = *stored.tensor;
    // The patch embedding keeps its inner dimensions apart.
    if (tensor.shape.front() != weight.shape.front() ||
        tensor.rows() * tensor.cols() != weight.num_elements()) {
      RequireRows(tensor, weight.shape);
    }
    Scaled(stored);
    return stored;
  }

  const GgufTensor& Find(const IndexWeight& weight) {
    const GgufTensor& tensor = *Use(weight.name).tensor;
    RequireRows(tensor, {weight.rows, weight.cols});
    return tensor;
  }

  std::shared_ptr<const GgufModel> model_;
  ModelConfig config_;
  GgufWeights weights_;
  std::vector<const MappedFile*> files_;
};

}  // namespace

std::unique_ptr<WeightSource> OpenGgufWeights(std::shared_ptr<const GgufModel> model,
                                              const ModelConfig& config) {
  return std::make_unique<GgufWeightSource>(std::move(model), config);
}

}  // namespace hadal
