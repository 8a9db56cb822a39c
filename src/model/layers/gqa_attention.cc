#include "model/layers/gqa_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "base/error.h"
#include "model/config/rope.h"
#include "model/layers/projections.h"

namespace hadal {
namespace {

Rope DeclareGqaRope(Builder& builder) {
  const ModelConfig& config = builder.config();
  WeightTable& weights = builder.weights();
  if (!weights.source().HasPrefix(kRopeDivisorsTensor).value_or(false)) {
    return builder.Rotary(config.rope, config.head_dim);
  }
  const auto divide =
      [plain = RopeFrequencies(config.rope, config.head_dim)](std::vector<float>& values) {
        std::ranges::transform(plain, values, values.begin(), std::divides());
      };
  return {.frequencies =
              weights.Floats({kRopeDivisorsTensor, {config.head_dim / 2}, {.mean = 1}}, divide),
          .magnitude = static_cast<float>(config.rope.magnitude)};
}

void NormalizeHeads(Backend& backend, const Tensor& heads, int head_dim, const Norm& norm) {
  if (norm.gain == nullptr) return;
  const Tensor rows =
      Tensor::Dense(heads.data, heads.dtype, heads.rows * heads.cols / head_dim, head_dim);
  backend.RmsNorm({.x = rows, .norm = norm, .out = rows});
}

}  // namespace

GqaAttention::GqaAttention(Builder& builder, const LayerSpec& layer)
    : exchange_(&builder.exchange()),
      head_dim_(builder.config().head_dim),
      rope_(DeclareGqaRope(builder)) {
  const ModelConfig& config = builder.config();
  if (builder.options().kv_cache_dtype == KvCacheDtype::kFp8E4m3) {
    Fail(ErrorCode::kUnsupported, "{} models have no fp8_e4m3 cache; use auto or bf16",
         NameOf(config.architecture));
  }
  const int d = config.hidden_size;
  const int heads = config.num_attention_heads;
  const int kv_heads = config.num_key_value_heads;
  const auto part = [&](const char* name, int rows, int cols) {
    return MatrixPart{layer.name + ".self_attn." + name, rows, cols};
  };
  const MatrixPart q = part("q_proj", heads * head_dim_, d);
  const MatrixPart k = part("k_proj", kv_heads * head_dim_, d);
  const MatrixPart v = part("v_proj", kv_heads * head_dim_, d);
  const MatrixPart o = part("o_proj", d, heads * head_dim_);
  const WeightTable& weights = builder.weights();
  const int granule = std::max({weights.Granule(q), weights.Granule(k), weights.Granule(v),
                                weights.Granule(o, MatrixRole::kBranchOutput)});
  // With more ways than key heads, neighbouring parts hold the same one.
  cut_ = builder.CutHeads(fmt::format("{} heads and {} key heads of {} in blocks of {}", heads,
                                      kv_heads, head_dim_, granule),
                          [&](int ways) {
                            return heads % ways == 0 &&
                                   (kv_heads % ways == 0 || ways % kv_heads == 0) &&
                                   q.rows / ways % granule == 0 &&
                                   k.rows / std::min(ways, kv_heads) % granule == 0;
                          });
  const int kv_ways = std::min(cut_.ways, kv_heads);
  const Slice q_rows = cut_.Of(heads).Times(head_dim_);
  const Slice kv_rows =
      SliceOf(kv_heads, kv_ways, cut_.part * kv_ways / cut_.ways).Times(head_dim_);

  const auto declare = [&](const MatrixPart& whole, Slice slice, MatrixRole role, bool has_bias) {
    BiasedLinear linear = {builder.AttentionLinear(whole, slice, role)};
    if (has_bias) {
      linear.bias =
          builder.weights().Floats({whole.module + ".bias", {whole.rows}, {.deviation = 0.02F}}) +
          (role == MatrixRole::kBranchOutput ? 0 : slice.first);
    }
    return linear;
  };
  q_proj_ = declare(q, q_rows, MatrixRole::kLinear, config.qkv_bias);
  k_proj_ = declare(k, kv_rows, MatrixRole::kLinear, config.qkv_bias);
  v_proj_ = declare(v, kv_rows, MatrixRole::kLinear, config.qkv_bias);
  o_proj_ = declare(o, q_rows, MatrixRole::kBranchOutput, config.o_bias);
  if (config.qk_norm) {
    q_norm_ = builder.RmsNorm(layer.name + ".self_attn.q_norm", head_dim_);
    k_norm_ = builder.RmsNorm(layer.name + ".self_attn.k_norm", head_dim_);
  }

  const int q_width = q_rows.count;
  const int kv_width = kv_rows.count;
  cache_ = builder.caches().Pool({.name = layer.name + ".kv",
                                  .format = builder.PlainCacheFormat(),
                                  .width = 2 * kv_width,
                                  .ways = kv_ways,
                                  .part = kv_rows.first / kv_width});
  q_ = builder.Activation("q", q_width);
  k_ = builder.Activation("k", kv_width);
  v_ = builder.Activation("v", kv_width);
  heads_ = builder.Activation("heads", q_width);
}

void GqaAttention::AddTo(const Pass& pass, const Tensor& x, const Norm& norm) const {
  const Tensor q = pass.Rows(q_), k = pass.Rows(k_), v = pass.Rows(v_), heads = pass.Rows(heads_);
  const std::array<Projection, 3> projections = {{{q_proj_.weight, q, q_proj_.bias},
                                                  {k_proj_.weight, k, k_proj_.bias},
                                                  {v_proj_.weight, v, v_proj_.bias}}};
  pass.backend.Linear({.x = x, .norm = norm, .projections = projections});
  NormalizeHeads(pass.backend, q, head_dim_, q_norm_);
  NormalizeHeads(pass.backend, k, head_dim_, k_norm_);
  pass.backend.GqaAttention(pass.batch, {.q = q,
                                         .k = k,
                                         .v = v,
                                         .head_dim = head_dim_,
                                         .rope = rope_,
                                         .scale = 1 / std::sqrt(static_cast<float>(head_dim_)),
                                         .cache = *cache_,
                                         .out = heads});
  exchange_->ProjectHeads(
      pass, cut_, heads,
      {.weight = o_proj_.weight, .out = x, .bias = o_proj_.bias, .accumulate = true});
}

}  // namespace hadal
