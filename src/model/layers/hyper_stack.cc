#include "model/layers/hyper_stack.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "model/layers/needed_rows.h"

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
      .norm = builder.RmsNorm(norm, config.hidden_size),
      .pre_weights =
          builder.family().window.delays_pre_weights ? PreWeights::kCarried : PreWeights::kOwn};
}

// `classes` is null until a layer needs them.
std::optional<Engram> DeclareEngram(Builder& builder, const LayerSpec& layer,
                                    const int32_t*& classes) {
  for (const EngramConfig::Table& table : builder.config().v41.engram.tables) {
    if (table.layer != layer.index) continue;
    if (classes == nullptr) classes = DeclareTokenClasses(builder);
    return Engram(builder, layer.name + ".engram", table, classes);
  }
  return std::nullopt;
}

}  // namespace

HyperStack::HyperStack(Builder& builder, const StackSpec& spec, WindowMode mode)
    : mode_(mode),
      window_(builder.config().v4.sliding_window),
      longest_reach_(std::max(builder.options().approximate_tail.value_or(INT_MAX), window_)) {
  // Groups share the experts of every layer, and do not know what each other's rows need.
  const bool has_upper = builder.family().window.keys_from_entries && mode == WindowMode::kCausal &&
                         builder.options().sharding.dp_size == 1;
  const auto suppliers = [&](int index) -> const WindowAttention& {
    return layers_.at(index - spec.layers.front().index).attention;
  };
  const int32_t* token_classes = nullptr;
  for (const LayerSpec& layer : spec.layers) {
    const std::string& name = layer.name;
    builder.BeginLayer(layer);
    layers_.push_back(
        {DeclareEngram(builder, layer, token_classes),
         DeclareConnection(builder, name + ".hc_attn", name + ".attn_norm", kToSublayer),
         WindowAttention(builder, layer, suppliers),
         DeclareConnection(builder, name + ".hc_ffn", name + ".ffn_norm", kToSublayer),
         FeedForward(builder, layer)});
    if (has_upper && (layer.entries_from == layer.index || layers_.back().engram)) {
      first_upper_ = layers_.size() - 1;
    }
  }

  const int d = builder.config().hidden_size;
  if (builder.family().window.delays_pre_weights) {
    layers_.front().to_attention.pre_weights = PreWeights::kFirstStream;
    to_head_ = {.norm = builder.RmsNorm(spec.final_norm, d), .pre_weights = PreWeights::kCarried};
    carried_ = builder.Activation("carried weights", kStreams, DType::kF32);
  } else {
    to_head_ = DeclareConnection(builder, spec.hc_head, spec.final_norm, kToHead);
  }
  streams_ = builder.Activation(spec.final_norm + " input", kStreams * d);
  hidden_ = builder.Activation(spec.final_norm + " output", d);
  mix_ = builder.Activation("mix", kHyperMixWidth, DType::kF32);
}

void HyperStack::Forward(const Pass& pass) const {
  using enum WindowAttention::Entries;
  RequestNextRows(pass, layers_.begin());
  Enter(pass, {}, layers_.begin());
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (i < first_upper_ || pass.notes.needed_from.empty()) {
      RunLayer(pass, i, kStore);
      continue;
    }
    const WindowAttention& attention = layers_[i].attention;
    const NeededRows needed(pass, Reach(i));
    const bool stores_apart = i == first_upper_ && !needed.cut_slots().empty();
    if (stores_apart) attention.StoreOnlyEntries(pass, pass.Rows(hidden_));
    // The first rows that run then read zeros, and not what the slot held before.
    for (const int slot : needed.cut_slots()) attention.ClearWindow(pass.backend, slot);
    if (needed.pass().batch.num_tokens > 0) {
      RunLayer(needed.pass(), i, stores_apart ? kStored : kStore);
    }
  }
}

void HyperStack::RunLayer(const Pass& pass, size_t index, WindowAttention::Entries entries) const {
  const Layer& layer = layers_[index];
  const Tensor x = pass.Rows(hidden_);
  layer.attention.Apply(pass, x, mode_, entries);
  Connect(pass, x, layer.to_ffn);
  layer.ffn.Apply(pass, x);
  if (index + 1 < layers_.size()) {
    Enter(pass, x, layers_.begin() + index + 1);
  } else {
    Connect(pass, x, to_head_);
  }
  WriteTaps(pass, static_cast<int>(index));
}

// A window for each layer from this one on, and one for a drafter's.
int HyperStack::Reach(size_t index) const {
  return std::min(static_cast<int>(layers_.size() - index + 1) * window_, longest_reach_);
}

void HyperStack::StoreContext(const Pass& pass, const Tensor& x, const Norm& norm) const {
  for (size_t first = 0; first < layers_.size(); first += kMaxProjections) {
    Projections of_context(pass);
    for (size_t i = first; i < std::min(first + kMaxProjections, layers_.size()); ++i) {
      layers_[i].attention.AddContextProjection(of_context);
    }
    of_context.Run(x, norm);
  }
  for (const Layer& layer : layers_) layer.attention.StoreContext(pass);
}

void HyperStack::HiddenBeforeNorm(const Pass& pass, const Tensor& out) const {
  Connection connection = WithActivations(pass, to_head_);
  connection.out = out;
  connection.normalizes = false;
  pass.backend.HyperConnect(connection);
}

void HyperStack::Connect(const Pass& pass, const Tensor& y, Connection connection) const {
  connection.y = y;
  pass.backend.HyperConnect(WithActivations(pass, connection));
}

void HyperStack::Enter(const Pass& pass, const Tensor& y, Layers::const_iterator layer) const {
  if (!layer->engram) return Connect(pass, y, layer->to_attention);
  if (!y.absent()) Connect(pass, y, {});
  layer->engram->AddTo(pass, pass.Rows(streams_));
  RequestNextRows(pass, layer + 1);
  Connect(pass, {}, layer->to_attention);
}

void HyperStack::RequestNextRows(const Pass& pass, Layers::const_iterator from) const {
  for (; from != layers_.end(); ++from) {
    if (from->engram) return from->engram->Request(pass);
  }
}

HyperStack::Connection HyperStack::WithActivations(const Pass& pass, Connection connection) const {
  connection.streams = pass.Rows(streams_);
  connection.mix = pass.Rows(mix_);
  connection.carried = pass.Rows(carried_);
  connection.out = pass.Rows(hidden_);
  return connection;
}

}  // namespace hadal
