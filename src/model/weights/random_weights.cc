// Random weights that keep activations near 1 and spread tokens evenly over the experts, so that a
// step reads and computes what it would with trained ones. A tensor's name is its seed.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "backend/experts/expert_file.h"
#include "backend/host/host_matrix.h"
#include "base/portable.h"
#include "checkpoint/blocks/values.h"
#include "model/weights/module_pattern.h"
#include "model/weights/weight_source.h"

namespace hadal {
namespace {

// Attention's output is much the same for all tokens of a sequence. Small branches keep it from
// drowning the embedding, which would send every token to the same experts.
constexpr float kBranchGain = 0.05F;

uint64_t SeedOf(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = MixBits(seed + letter);
  return seed;
}

float DeviationOf(const MatrixWeight& weight) {
  if (weight.role == MatrixRole::kLookup) return 1;
  const float gain = weight.role == MatrixRole::kBranchOutput ? kBranchGain : 1;
  return gain / std::sqrt(static_cast<float>(weight.parts.front().cols));
}

// Writes `count` experts like these. Values repeat from one to the next, but no place in the file
// does, so each read goes to the disk.
std::vector<std::array<FileMatrix, 3>> WriteRandomExperts(const FfnWeights& weights, int64_t count,
                                                          experts::ExpertFile& file) {
  std::vector<std::array<FileMatrix, 3>> written(count);
  ThreadPool pool(1);
  for (size_t part = 0; part < weights.size(); ++part) {
    Matrix matrix = weights[part].matrix;
    matrix.shape.groups = 1;
    if (const MatrixShape& shape = matrix.shape; IsBlockFormat(shape.format)) {
      const blocks::RandomBlocks random(shape.format, shape.rows, shape.cols, part,
                                        DeviationOf(weights[part]));
      for (auto& expert : written) expert[part] = file.Append(random.matrix());
      continue;
    }
    std::vector<std::byte> bytes(HostMatrix(matrix).total_bytes());
    matrix.data = bytes.data();
    HostMatrix(matrix).Fill(part, DeviationOf(weights[part]), pool);
    for (auto& expert : written) expert[part] = file.Append(HostMatrix(matrix).Group(0));
  }
  return written;
}

class RandomWeights final : public WeightSource {
 public:
  explicit RandomWeights(const QuantizationConfig& quantization)
      : unquantized_(quantization.unquantized), linear_(quantization.linear) {
    for (const QuantizationConfig::Rule& rule : quantization.rules) {
      rules_.emplace_back(CompileModulePattern(rule.pattern), rule.format);
    }
  }

  std::optional<bool> HasPrefix(const std::string& /*prefix*/) const override { return {}; }
  std::vector<std::filesystem::path> Files() const override { return {}; }

  WeightFormat FormatOf(const MatrixPart& part, MatrixRole role) override {
    if (role == MatrixRole::kUnquantized || role == MatrixRole::kLookup) return unquantized_;
    for (const auto& [matches, format] : rules_) {
      if (matches(part.module)) return format;
    }
    return linear_;
  }

  void Claim(const MatrixWeight& /*weight*/) override {}
  void Claim(const FloatWeight& /*weight*/) override {}
  void Claim(const IndexWeight& /*weight*/) override {}
  RowTableFiles ClaimRowTable(const MatrixPart& /*whole*/) override { return {}; }
  void Skip(const std::string& /*prefix*/) override {}
  void CheckAllClaimed() const override {}

  void Load(const MatrixWeight& weight, Backend& backend) override {
    // Ranks that hold other slices of the tensor get other values.
    const MatrixPart& part = weight.parts.front();
    const uint64_t seed = SeedOf(part.module) + part.first_row + part.first_col;
    backend.FillMatrix(weight.matrix, seed, DeviationOf(weight));
  }

  std::vector<float> Read(const FloatWeight& weight) override {
    std::vector<float> values(weight.num_elements());
    uint64_t counter = SeedOf(weight.name);
    const float half_range = std::numbers::sqrt3_v<float> * weight.spread.deviation;
    for (float& value : values) {
      const float uniform = static_cast<float>(MixBits(counter++) >> 40) * 0x1p-23F - 1;
      value = weight.spread.mean + half_range * uniform;
    }
    return values;
  }

  // Each row is the start of a shuffle, so it has no repeats.
  std::vector<int32_t> Read(const IndexWeight& weight) override {
    std::vector<int32_t> deck(weight.limit);
    std::iota(deck.begin(), deck.end(), 0);
    std::vector<int32_t> values;
    values.reserve(weight.rows * weight.cols);
    uint64_t counter = SeedOf(weight.name);
    for (int64_t row = 0; row < weight.rows; ++row) {
      for (int64_t col = 0; col < weight.cols; ++col) {
        std::swap(deck[col], deck[col + MixBits(counter++) % (weight.limit - col)]);
        values.push_back(deck[col]);
      }
    }
    return values;
  }

  // Writing a model would take minutes, so the experts on the disk share the places of a smaller
  // file.
  void LocateExperts(std::span<const FfnWeights> weights, const std::filesystem::path& folder,
                     ExpertStoreSpec& spec) override {
    constexpr int64_t kMostFileBytes = int64_t{4} << 30;
    if (spec.tiers.UsesDisk()) file_.emplace(folder);
    const double file_share = std::min(
        1.0, 1.0 * std::min(spec.tiers.DiskBytes(), kMostFileBytes) / spec.tiers.ExpertBytes());
    for (size_t index = 0; index < weights.size(); ++index) {
      StoredLayer& layer = spec.layers[index];
      std::ranges::transform(weights[index], layer.random_deviations.emplace().begin(),
                             DeviationOf);
      if (!file_) continue;
      const auto written = WriteRandomExperts(
          weights[index], std::max<int64_t>(file_share * layer.num_experts(), 1), *file_);
      for (int group = 0; group < layer.num_experts(); ++group)
        layer.sources.push_back(written[group % written.size()]);
    }
    if (file_) spec.files = {file_->Finish()};
  }

 private:
  WeightFormat unquantized_;
  WeightFormat linear_;
  std::vector<std::pair<ModuleMatcher, WeightFormat>> rules_;
  std::optional<experts::ExpertFile> file_;
};

}  // namespace

std::unique_ptr<WeightSource> CreateRandomWeights(const QuantizationConfig& quantization) {
  return std::make_unique<RandomWeights>(quantization);
}

}  // namespace hadal
