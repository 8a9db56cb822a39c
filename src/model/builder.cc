#include "model/builder.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "model/config/rope.h"

namespace hadal {

Builder::Builder(Backend& backend, const ModelConfig& config, const ModelOptions& options,
                 WeightSource& source, const Memory& memory, Communicator* communicator)
    : backend_(backend),
      config_(config),
      options_(options),
      weights_(backend, source, memory.weights, memory.host_weights),
      activations_(memory.activations),
      exchange_(*this, communicator) {}

Norm Builder::RmsNorm(const std::string& module, int width) {
  return {.gain = weights_.Floats({module + ".weight", {width}, {.mean = 1, .deviation = 0.02F}}),
          .eps = config_.rms_norm_eps};
}

Rope Builder::Rotary(const RopeConfig& rope, int width) {
  return {.frequencies = weights_.Constant(RopeFrequencies(rope, width)),
          .magnitude = static_cast<float>(rope.magnitude)};
}

bool Builder::RoundsAsInTraining() const {
  return (family().trained_with_packed_cache && backend_.info().prefers_packed_cache) ||
         options_.kv_cache_dtype == KvCacheDtype::kFp8E4m3;
}

CacheFormat Builder::ChooseCacheFormat(CacheFormat packed) const {
  const bool use_packed = options_.kv_cache_dtype != KvCacheDtype::kBf16 && RoundsAsInTraining();
  return use_packed ? packed : PlainCacheFormat();
}

CacheFormat Builder::PlainCacheFormat() const {
  return options_.kv_cache_dtype == KvCacheDtype::kBf16 ? CacheFormat::kBf16
                                                        : backend_.info().plain_cache_format;
}

Tensor Builder::Activation(std::string_view name, int cols) {
  return Activation(name, cols, backend_.info().activation_dtype);
}

Tensor Builder::Activation(std::string_view name, int cols, DType dtype) {
  Tensor& tensor = named_activations_[{std::string(name), cols, dtype}];
  if (tensor.absent()) tensor = Rows(options_.max_tokens, cols, dtype);
  return tensor;
}

Tensor Builder::Rows(int64_t rows, int cols, DType dtype) {
  return Tensor::Dense(activations_.Take(rows * cols * ElementBytes(dtype)), dtype, rows, cols);
}

std::vector<std::span<std::byte>> Builder::ActivationsBeyond(int rows) const {
  std::vector<std::span<std::byte>> ranges;
  for (const auto& [key, tensor] : named_activations_) {
    if (rows >= tensor.rows) continue;
    const int64_t row_bytes = tensor.cols * ElementBytes(tensor.dtype);
    ranges.emplace_back(static_cast<std::byte*>(tensor.data) + rows * row_bytes,
                        (tensor.rows - rows) * row_bytes);
  }
  return ranges;
}

int Builder::StoreExperts(StoredLayer layer, FfnWeights weights) {
  layer.expert_bytes = ExpertSlotBytes(
      layer.experts, [this](const MatrixShape& shape) { return backend_.MatrixBytes(shape); });
  stored_layers_.push_back(std::move(layer));
  stored_weights_.push_back(std::move(weights));
  return static_cast<int>(stored_layers_.size()) - 1;
}

int32_t* Builder::RowValues(std::string_view name) {
  return Activation(name, 1, DType::kI32).Row<int32_t>(0);
}

void Builder::BeginLayer(const LayerSpec& layer) {
  layer_plans_.push_back({.name = layer.name, .kind = layer.kind, .drafter = layer.drafter});
  expert_counters_.push_back(nullptr);
}

Matrix Builder::AttentionLinear(const std::string& module, int rows, int cols, MatrixRole role) {
  const Matrix matrix = weights_.Linear(module, rows, cols, role);
  NoteFormat(matrix, layer_plan().attention_formats);
  return matrix;
}

Matrix Builder::AttentionLinear(const MatrixPart& whole, Slice slice, MatrixRole role) {
  const Matrix matrix = weights_.Sliced(whole, slice, role);
  NoteFormat(matrix, layer_plan().attention_formats);
  return matrix;
}

HeadCut Builder::CutHeads(std::string_view limit, const std::function<bool(int ways)>& allows) {
  const int ranks = options_.sharding.group_size();
  const int ways = MostWays(ranks, allows);
  if (ways < ranks) {
    NoteSharding(
        fmt::format("{} do not allow attention to be cut {} ways, so {} ranks replicate {}", limit,
                    ranks, ranks / ways, ways == 1 ? "it" : fmt::format("each of {} parts", ways)));
  }
  return {ways, options_.sharding.rank_in_group() % ways};
}

void Builder::NoteSharding(const std::string& note) {
  if (std::ranges::count(sharding_notes_, note) == 0) sharding_notes_.push_back(note);
}

int32_t* Builder::ExpertCounters() {
  expert_counters_.back() =
      static_cast<int32_t*>(activations_.Take(moe().n_routed_experts * sizeof(int32_t)));
  return expert_counters_.back();
}

void NoteFormat(const Matrix& matrix, std::vector<WeightFormat>& formats) {
  if (std::find(formats.begin(), formats.end(), matrix.shape.format) == formats.end()) {
    formats.push_back(matrix.shape.format);
  }
}

}  // namespace hadal
