#include "model/layers/gqa_attention.h"

#include <array>
#include <cmath>
#include <string>

#include "base/error.h"
#include "model/layers/projections.h"

namespace hadal {

GqaAttention::GqaAttention(Builder& builder, const LayerSpec& layer)
    : head_dim_(builder.config().head_dim),
      rope_(builder.Rotary(builder.config().rope, head_dim_)) {
  const ModelConfig& config = builder.config();
  if (builder.options().kv_cache_dtype == KvCacheDtype::kFp8E4m3) {
    Fail(ErrorCode::kUnsupported, "{} models have no fp8_e4m3 cache; use auto or bf16",
         NameOf(config.architecture));
  }
  builder.layer_plan().attention = "GQA";
  const auto declare = [&](const char* name, int rows, int cols, MatrixRole role, bool has_bias) {
    const std::string module = layer.name + ".self_attn." + name;
    BiasedLinear linear = {builder.AttentionLinear(module, rows, cols, role)};
    if (has_bias) {
      linear.bias = builder.weights().Floats({module + ".bias", {rows}, {.deviation = 0.02F}});
    }
    return linear;
  };
  const int d = config.hidden_size;
  const int q_width = config.num_attention_heads * head_dim_;
  const int kv_width = config.num_key_value_heads * head_dim_;
  q_proj_ = declare("q_proj", q_width, d, MatrixRole::kLinear, config.qkv_bias);
  k_proj_ = declare("k_proj", kv_width, d, MatrixRole::kLinear, config.qkv_bias);
  v_proj_ = declare("v_proj", kv_width, d, MatrixRole::kLinear, config.qkv_bias);
  o_proj_ = declare("o_proj", d, q_width, MatrixRole::kBranchOutput, config.o_bias);

  cache_ = builder.caches().Pool(
      {.name = layer.name + ".kv", .format = builder.PlainCacheFormat(), .width = 2 * kv_width});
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
  pass.backend.GqaAttention(pass.batch, {.q = q,
                                         .k = k,
                                         .v = v,
                                         .head_dim = head_dim_,
                                         .rope = rope_,
                                         .scale = 1 / std::sqrt(static_cast<float>(head_dim_)),
                                         .cache = *cache_,
                                         .out = heads});
  Project(pass.backend, heads, {},
          {.weight = o_proj_.weight, .out = x, .bias = o_proj_.bias, .accumulate = true});
}

}  // namespace hadal
