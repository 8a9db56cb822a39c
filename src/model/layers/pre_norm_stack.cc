#include "model/layers/feed_forward.h"
#include "model/layers/gqa_attention.h"
#include "model/layers/mla_attention.h"
#include "model/layers/stack.h"

namespace hadal {
namespace {

template <typename Attention>
class PreNormStack final : public Stack {
 public:
  PreNormStack(Builder& builder, const StackSpec& spec) {
    const int d = builder.config().hidden_size;
    for (const LayerSpec& layer : spec.layers) {
      builder.BeginLayer(layer);
      // Old versions of transformers saved RoPE's frequencies.
      builder.weights().source().Skip(layer.name + ".self_attn.rotary_emb.");
      layers_.push_back({builder.RmsNorm(layer.name + ".input_layernorm", d),
                         Attention(builder, layer),
                         builder.RmsNorm(layer.name + ".post_attention_layernorm", d),
                         FeedForward(builder, layer)});
    }
    final_norm_ = builder.RmsNorm(spec.final_norm, d);
    residual_ = builder.Activation(spec.final_norm + " input", d);
    hidden_ = builder.Activation(spec.final_norm + " output", d);
  }

  void Forward(const Pass& pass) const override {
    const Tensor x = pass.Rows(residual_);
    for (int i = 0; i < std::ssize(layers_); ++i) {
      const Layer& layer = layers_[i];
      layer.attention.AddTo(pass, x, layer.attention_norm);
      layer.ffn.AddTo(pass, x, layer.ffn_norm);
      WriteTaps(pass, i);
    }
    pass.backend.RmsNorm({.x = x, .norm = final_norm_, .out = pass.Rows(hidden_)});
  }

  const Tensor& residual() const override { return residual_; }
  const Tensor& hidden() const override { return hidden_; }
  const Tensor& mtp_state() const override { return hidden_; }

 private:
  struct Layer {
    Norm attention_norm;
    Attention attention;
    Norm ffn_norm;
    FeedForward ffn;
  };

  std::vector<Layer> layers_;
  Norm final_norm_;
  Tensor residual_, hidden_;
};

}  // namespace

std::unique_ptr<Stack> BuildGqaStack(Builder& builder, const StackSpec& spec) {
  return std::make_unique<PreNormStack<GqaAttention>>(builder, spec);
}

std::unique_ptr<Stack> BuildMlaStack(Builder& builder, const StackSpec& spec) {
  return std::make_unique<PreNormStack<MlaAttention>>(builder, spec);
}

}  // namespace hadal
