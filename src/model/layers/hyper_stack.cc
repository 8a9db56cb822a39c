#include "model/layers/hyper_stack.h"

#include <cmath>

namespace hadal {
namespace {

struct ConnectionShape {
  int fn_rows;
  int num_scales;
};

constexpr ConnectionShape kToSublayer = {.fn_rows = kStreams + kHyperMixWidth, .num_scales = 3};
constexpr ConnectionShape kToHead = {.fn_rows = kStreams, .num_scales = 1};

HyperConnectArgs DeclareConnection(Builder& builder, const std::string& prefix,
                                   const std::string& norm, ConnectionShape shape) {
  const ModelConfig& config = builder.config();
  WeightTable& weights = builder.weights();
  const int width = kStreams * config.hidden_size;
  const float fn_deviation = 1 / std::sqrt(static_cast<float>(width));
  return {
      .fn_rows = shape.fn_rows,
      .fn = weights.Floats({prefix + "_fn", {shape.fn_rows, width}, {.deviation = fn_deviation}}),
      .base = weights.Floats({prefix + "_base", {shape.fn_rows}, {.deviation = 0.5F}}),
      .scale = weights.Floats({prefix + "_scale", {shape.num_scales}, {.mean = 0.5F}}),
      .hc_eps = config.v4.hc_eps,
      .sinkhorn_iters = config.v4.hc_sinkhorn_iters,
      .norm = builder.RmsNorm(norm, config.hidden_size)};
}

}  // namespace

HyperStack::HyperStack(Builder& builder, const StackSpec& spec, WindowMode mode) : mode_(mode) {
  const auto suppliers = [&](int index) -> const WindowAttention& {
    return layers_.at(index - spec.layers.front().index).attention;
  };
  for (const LayerSpec& layer : spec.layers) {
    const std::string& name = layer.name;
    builder.BeginLayer(layer);
    layers_.push_back(
        {DeclareConnection(builder, name + ".hc_attn", name + ".attn_norm", kToSublayer),
         WindowAttention(builder, layer, suppliers),
         DeclareConnection(builder, name + ".hc_ffn", name + ".ffn_norm", kToSublayer),
         FeedForward(builder, layer)});
  }
  to_head_ = DeclareConnection(builder, spec.hc_head, spec.final_norm, kToHead);

  const int d = builder.config().hidden_size;
  streams_ = builder.Activation(spec.final_norm + " input", kStreams * d);
  hidden_ = builder.Activation(spec.final_norm + " output", d);
  mix_ = builder.Activation("mix", kHyperMixWidth, DType::kF32);
}

void HyperStack::Forward(const Pass& pass) const {
  const Tensor x = pass.Rows(hidden_);
  Connect(pass, {}, layers_.front().to_attention);
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = layers_[i];
    layer.attention.Apply(pass, x, mode_);
    Connect(pass, x, layer.to_ffn);
    layer.ffn.Apply(pass, x);
    Connect(pass, x, i + 1 < layers_.size() ? layers_[i + 1].to_attention : to_head_);
    WriteTaps(pass, static_cast<int>(i));
  }
}

void HyperStack::StoreContext(const Pass& pass, const Tensor& x, const Norm& norm) const {
  for (const Layer& layer : layers_) layer.attention.StoreContext(pass, x, norm);
}

void HyperStack::HiddenBeforeNorm(const Pass& pass, const Tensor& out) const {
  Connection connection = to_head_;
  connection.streams = pass.Rows(streams_);
  connection.mix = pass.Rows(mix_);
  connection.out = out;
  connection.normalizes = false;
  pass.backend.HyperConnect(connection);
}

void HyperStack::Connect(const Pass& pass, const Tensor& y, Connection connection) const {
  connection.streams = pass.Rows(streams_);
  connection.mix = pass.Rows(mix_);
  connection.y = y;
  connection.out = pass.Rows(hidden_);
  pass.backend.HyperConnect(connection);
}

}  // namespace hadal
