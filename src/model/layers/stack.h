// A run of decoder layers and their final norm: a backbone, or the layers of a drafter.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "model/builder.h"

namespace hadal {

struct StackSpec {
  std::vector<LayerSpec> layers;
  std::string final_norm;  // The module's name.
  std::string hc_head;     // V4: what the names of hc_head's tensors start with.
};

class Stack {
 public:
  virtual ~Stack() = default;

  // Takes the batch's rows of residual() through the layers, and leaves the result in hidden().
  virtual void Forward(const Pass& pass) const = 0;

  // As in ModelPlan.
  virtual int tail_tokens() const { return 0; }

  // Makes Forward leave the mean of residual()'s streams after a layer in `out`, [max_tokens, d].
  void AddTap(int layer, const Tensor& out) { taps_.emplace_back(layer, out); }

  // All three are [max_tokens, ...], act.
  virtual const Tensor& residual() const = 0;   // d wide; in V4, four streams of d.
  virtual const Tensor& hidden() const = 0;     // d wide: what the head reads.
  virtual const Tensor& mtp_state() const = 0;  // The one of those two that an MTP layer reads.

 protected:
  void WriteTaps(const Pass& pass, int layer) const {
    for (const auto& [tapped, out] : taps_) {
      if (tapped != layer) continue;
      pass.backend.AddBlocks({.x = pass.Rows(residual()),
                              .out = pass.Rows(out),
                              .width = static_cast<int>(out.cols),
                              .scale = static_cast<float>(out.cols) / residual().cols,
                              .keep = 0});
    }
  }

 private:
  std::vector<std::pair<int, Tensor>> taps_;
};

// Stacks with one residual stream and a norm before each sublayer.
std::unique_ptr<Stack> BuildGqaStack(Builder& builder, const StackSpec& spec);
std::unique_ptr<Stack> BuildMlaStack(Builder& builder, const StackSpec& spec);

}  // namespace hadal
