// Chooses the source of a model's weights.
#include <utility>

#include "checkpoint/metadata.h"
#include "model/weights/weight_source.h"

namespace hadal {
namespace {

// Random weights with the names, shapes and formats of a real source, whose values are never read.
class RandomWeightsLike final : public WeightSource {
 public:
  explicit RandomWeightsLike(std::unique_ptr<WeightSource> real) : real_(std::move(real)) {}

  std::optional<bool> HasPrefix(const std::string& prefix) const override {
    return real_->HasPrefix(prefix);
  }
  WeightFormat FormatOf(const MatrixPart& part, MatrixRole role) override {
    return real_->FormatOf(part, role);
  }
  void Claim(const MatrixWeight& weight) override { real_->Claim(weight); }
  void Claim(const FloatWeight& weight) override { real_->Claim(weight); }
  void Claim(const IndexWeight& weight) override { real_->Claim(weight); }
  RowTableFiles ClaimRowTable(const MatrixPart& whole) override {
    return {.format = real_->ClaimRowTable(whole).format};
  }
  void Skip(const std::string& prefix) override { real_->Skip(prefix); }
  void CheckAllClaimed() const override { real_->CheckAllClaimed(); }
  std::vector<std::filesystem::path> Files() const override { return random_->Files(); }

  void Load(const MatrixWeight& weight, Backend& backend) override {
    random_->Load(weight, backend);
  }
  std::vector<float> Read(const FloatWeight& weight) override { return random_->Read(weight); }
  std::vector<int32_t> Read(const IndexWeight& weight) override { return random_->Read(weight); }
  void LocateExperts(std::span<const FfnWeights> weights, const std::filesystem::path& folder,
                     ExpertStoreSpec& spec) override {
    random_->LocateExperts(weights, folder, spec);
  }

 private:
  std::unique_ptr<WeightSource> real_;
  std::unique_ptr<WeightSource> random_ = CreateRandomWeights({});
};

}  // namespace

std::unique_ptr<WeightSource> OpenWeights(const ModelMetadata& metadata, const ModelConfig& config,
                                          LoadFormat format) {
  const bool is_random = format == LoadFormat::kDummy;
  if (!metadata.gguf()) {
    return is_random ? CreateRandomWeights(config.quantization)
                     : OpenCheckpointWeights(metadata.path(), config.architecture);
  }
  std::unique_ptr<WeightSource> real = OpenGgufWeights(metadata.gguf(), config);
  if (!is_random) return real;
  return std::make_unique<RandomWeightsLike>(std::move(real));
}

}  // namespace hadal
