// The layers of V4 and V4.1. Manifold-constrained hyper-connections (mHC) take the place of the
// residual additions: each sublayer reads a mix of four streams and is mixed back into them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/engram/engram.h"
#include "model/layers/feed_forward.h"
#include "model/layers/stack.h"
#include "model/layers/window_attention.h"

namespace hadal {

class HyperStack final : public Stack {
 public:
  // `mode` is how the layers attend: kCausal, or kBlock for DSpark.
  HyperStack(Builder& builder, const StackSpec& spec, WindowMode mode = WindowMode::kCausal);

  void Forward(const Pass& pass) const override;
  int tail_tokens() const override {
    return first_upper_ < layers_.size() ? Reach(first_upper_) : 0;
  }

  // Gives every layer's window the entries of norm(x), with x [T, d], act.
  void StoreContext(const Pass& pass, const Tensor& x, const Norm& norm) const;

  // After Forward: hidden() as it was before its norm, into `out`, [T, d], act.
  void HiddenBeforeNorm(const Pass& pass, const Tensor& out) const;

  const Tensor& residual() const override { return streams_; }
  const Tensor& hidden() const override { return hidden_; }
  const Tensor& mtp_state() const override { return streams_; }

 private:
  // The weights that lead into a sublayer or the head; the activations are left out.
  using Connection = HyperConnectArgs;

  struct Layer {
    std::optional<Engram> engram;
    Connection to_attention;
    WindowAttention attention;
    Connection to_ffn;
    FeedForward ffn;
  };
  using Layers = std::vector<Layer>;

  // From the layer's attention to the next one's input.
  void RunLayer(const Pass& pass, size_t index, WindowAttention::Entries entries) const;
  // How far before a needed position an upper layer must begin.
  int Reach(size_t index) const;
  // Mixes `y`, the last sublayer's output, into the streams, and puts the next input in hidden().
  void Connect(const Pass& pass, const Tensor& y, Connection connection) const;
  // The same into a layer's attention, with its Engram between the two.
  void Enter(const Pass& pass, const Tensor& y, Layers::const_iterator layer) const;
  // For the first Engram from that layer on.
  void RequestNextRows(const Pass& pass, Layers::const_iterator from) const;
  Connection WithActivations(const Pass& pass, Connection connection) const;

  WindowMode mode_;
  Layers layers_;
  // Once this layer has stored its compressed entries, the rest keep only windows. Past the end if
  // every layer must run every row.
  size_t first_upper_ = SIZE_MAX;
  int window_;
  int longest_reach_;
  Connection to_head_;
  Tensor streams_, mix_, carried_, hidden_;
};

}  // namespace hadal
