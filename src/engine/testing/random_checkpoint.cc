#include "engine/testing/random_checkpoint.h"

#include <cmath>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "backend/create.h"
#include "base/error.h"
#include "base/file.h"
#include "base/numeric.h"
#include "checkpoint/testing/write_safetensors.h"
#include "model/network.h"

namespace hadal {
namespace {

// Makes up each tensor that a network claims.
class CheckpointWriter final : public WeightSource {
 public:
  explicit CheckpointWriter(const ModelConfig& config)
      : random_(CreateRandomWeights(config.quantization)) {}

  std::optional<bool> HasPrefix(const std::string& /*prefix*/) const override { return {}; }
  std::vector<std::filesystem::path> Files() const override { return {}; }
  WeightFormat FormatOf(const MatrixPart& part, MatrixRole role) override {
    return random_->FormatOf(part, role);
  }

  void Claim(const MatrixWeight& weight) override {
    for (const MatrixPart& part : weight.parts) {
      if (bytes_.contains(part.module + ".weight")) continue;
      const bool is_lookup = weight.role == MatrixRole::kLookup;
      AddMatrix(part, weight.matrix.shape.format, is_lookup ? 1 : 1 / std::sqrt(part.cols));
    }
  }
  void Claim(const FloatWeight& weight) override {
    Add(weight.name, DType::kF32, weight.shape, random_->Read(weight));
  }
  void Claim(const IndexWeight& weight) override {
    Add(weight.name, DType::kI32, {weight.rows, weight.cols}, random_->Read(weight));
  }
  RowTableFiles ClaimRowTable(const MatrixPart& whole) override {
    AddMatrix(whole, WeightFormat::kBf16, 1);
    return {};
  }

  void Skip(const std::string& /*prefix*/) override {}
  void CheckAllClaimed() const override {}
  void Load(const MatrixWeight& /*weight*/, Backend& /*backend*/) override {}
  std::vector<float> Read(const FloatWeight& /*weight*/) override { return {}; }
  std::vector<int32_t> Read(const IndexWeight& /*weight*/) override { return {}; }
  void LocateExperts(std::span<const FfnWeights> /*weights*/,
                     const std::filesystem::path& /*folder*/, ExpertStoreSpec& /*spec*/) override {}

  void Write(const std::filesystem::path& path) const { WriteSafetensors(path, tensors_); }

 private:
  // In [-1, 1).
  float Uniform() { return static_cast<float>(generator_() >> 40) * 0x1p-23F - 1; }

  template <typename Make>
  static auto Generate(int64_t count, const Make& make) {
    std::vector<decltype(make())> values(count);
    for (auto& value : values) value = make();
    return values;
  }

  // Neighbouring scales differ widely, so a slice with the wrong ones is far off.
  void AddMatrix(const MatrixPart& part, WeightFormat format, float deviation) {
    const std::string values = part.module + ".weight";
    const std::string scales = part.module + ".weight_scale";
    const int64_t rows = part.rows, cols = part.cols;
    if (format == WeightFormat::kBf16) {
      return Add(values, DType::kBf16, {rows, cols},
                 Generate(rows * cols, [&] { return FloatToBf16(2 * deviation * Uniform()); }));
    }
    if (format == WeightFormat::kMxfp4) {
      Add(values, DType::kU8, {rows, cols / 2},
          Generate(rows * cols / 2, [&] { return static_cast<uint8_t>(generator_()); }));
      return Add(scales, DType::kU8, {rows, cols / kMxfp4GroupSize},
                 Generate(rows * cols / kMxfp4GroupSize,
                          [&] { return CeilToE8m0(deviation / 4 * std::exp2(Uniform())); }));
    }
    HADAL_CHECK(format == WeightFormat::kFp8Block || format == WeightFormat::kFp8SmallBlock);
    const int block = TraitsOf(format).scale_rows;
    Add(values, DType::kE4m3, {rows, cols},
        Generate(rows * cols, [&] { return FloatToE4m3(2 * Uniform()); }));
    const std::vector<int64_t> grid = {CeilDiv(rows, block), CeilDiv(cols, block)};
    Add(scales, DType::kF32, grid,
        Generate(grid[0] * grid[1], [&] { return deviation * std::exp2(Uniform()); }));
  }

  template <typename T>
  void Add(const std::string& name, DType dtype, const Shape& shape, const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    const auto [entry, is_new] = bytes_.try_emplace(name, bytes.begin(), bytes.end());
    if (is_new) tensors_.push_back({name, dtype, shape, entry->second});
  }

  std::unique_ptr<WeightSource> random_;
  std::mt19937_64 generator_;
  std::map<std::string, std::vector<std::byte>> bytes_;
  std::vector<StoredTensor> tensors_;
};

// Enough of a tokenizer for Engram. Entries that differ only in their spaces are of one class.
void WriteVocabulary(const std::filesystem::path& folder, int size, int num_classes) {
  std::string entries;
  for (int id = 0; id < size; ++id) {
    entries += fmt::format(R"({}"{}{}": {})", id > 0 ? ", " : "", id % num_classes,
                           std::string(id / num_classes, ' '), id);
  }
  WriteFile(folder / "tokenizer.json", R"({"model": {"vocab": {)" + entries + "}}}");
}

}  // namespace

void WriteRandomCheckpoint(const std::filesystem::path& folder) {
  const std::unique_ptr<Backend> backend = CreateBackend({.device = Device::kReference});
  const ModelConfig config = ReadModelConfig(folder);
  const ModelOptions options;
  CheckpointWriter writer(config);
  const Builder::Memory no_memory;
  Builder builder(*backend, config, options, writer, no_memory);
  BuildNetwork(builder, config.num_hidden_layers);
  writer.Write(folder / "model.safetensors");
  if (const EngramConfig& engram = config.v41.engram; !engram.tables.empty()) {
    WriteVocabulary(folder, config.vocab_size, engram.compressed_vocab_size);
  }
}

}  // namespace hadal
