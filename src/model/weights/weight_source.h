// Where a model's weights come from: a checkpoint, or a random generator.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/expert_store.h"
#include "checkpoint/row_table_files.h"
#include "model/config.h"
#include "model/options.h"

namespace hadal {

class ModelMetadata;
struct GgufModel;

// Tensors that only GGUF files have: Engram's class of each token, [vocab_size, 1], and Llama 3's
// divisor of each rotary frequency.
inline constexpr const char* kTokenClassesTensor = "engram.token_classes";
inline constexpr const char* kRopeDivisorsTensor = "rope_divisors";

// What a matrix is for. It decides how a random one is stored and scaled.
enum class MatrixRole {
  kLinear,
  kBranchOutput,  // A linear layer whose result joins the residual stream.
  kUnquantized,   // A linear layer that no published checkpoint quantises.
  kLookup,        // A table that a token reads one row of.
};

// A stored matrix [rows, cols], and where in it one group of a Matrix begins.
struct MatrixPart {
  std::string module;  // The tensor's name without ".weight".
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t first_row = 0;
  int64_t first_col = 0;
};

struct MatrixWeight {
  Matrix matrix;
  MatrixRole role = MatrixRole::kLinear;
  std::vector<MatrixPart> parts;  // One for each group.
};

using FfnWeights = std::array<MatrixWeight, 3>;  // As kFfnMembers.

// The values that a random array takes.
struct Spread {
  float mean = 0;
  float deviation = 0;
};

// A small tensor that is kept as f32, whatever it is stored as.
struct FloatWeight {
  std::string name;
  std::vector<int64_t> shape;
  Spread spread;

  int64_t num_elements() const {
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    return count;
  }
};

// A table of i32 in [0, limit).
struct IndexWeight {
  std::string name;
  int64_t rows = 0;
  int64_t cols = 0;
  int32_t limit = 0;
};

class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // These read headers only, and throw Error naming the tensor.
  //
  // Whether a tensor's name starts with `prefix`; nothing if the source makes up any tensor.
  virtual std::optional<bool> HasPrefix(const std::string& prefix) const = 0;
  virtual WeightFormat FormatOf(const MatrixPart& part, MatrixRole role) = 0;
  // Checks that the tensors are there as described, and notes that they are used.
  virtual void Claim(const MatrixWeight& weight) = 0;
  virtual void Claim(const FloatWeight& weight) = 0;
  virtual void Claim(const IndexWeight& weight) = 0;
  // Likewise for a whole matrix that is never loaded.
  virtual RowTableFiles ClaimRowTable(const MatrixPart& whole) = 0;
  // Notes that the tensors whose names start with `prefix` are left out on purpose.
  virtual void Skip(const std::string& prefix) = 0;
  virtual void CheckAllClaimed() const = 0;
  // Every file that holds any of the weights. Stored prefixes are keyed by their contents.
  virtual std::vector<std::filesystem::path> Files() const = 0;

  virtual void Load(const MatrixWeight& weight, Backend& backend) = 0;
  virtual std::vector<float> Read(const FloatWeight& weight) = 0;
  virtual std::vector<int32_t> Read(const IndexWeight& weight) = 0;
  // Tells a store where to read the experts of each of its layers. A source may write files for
  // that in `folder`.
  virtual void LocateExperts(std::span<const FfnWeights> weights,
                             const std::filesystem::path& folder, ExpertStoreSpec& spec) = 0;
};

// One of the three below. Random weights for a GGUF model take each tensor's own type.
std::unique_ptr<WeightSource> OpenWeights(const ModelMetadata& metadata, const ModelConfig& config,
                                          LoadFormat format);

std::unique_ptr<WeightSource> OpenGgufWeights(std::shared_ptr<const GgufModel> model,
                                              const ModelConfig& config);
std::unique_ptr<WeightSource> OpenCheckpointWeights(const std::filesystem::path& folder,
                                                    Architecture architecture);
std::unique_ptr<WeightSource> CreateRandomWeights(const QuantizationConfig& quantization);

}  // namespace hadal
