// A run of decoder layers and their final norm: a backbone, or the layers of a drafter.
#pragma once

#include <memory>
#include <string>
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

  // All three are [max_tokens, ...], act.
  virtual const Tensor& residual() const = 0;   // d wide; in V4, four streams of d.
  virtual const Tensor& hidden() const = 0;     // d wide: what the head reads.
  virtual const Tensor& mtp_state() const = 0;  // The one of those two that an MTP layer reads.
};

// The stack of V2 to V3.2, Qwen2 and Llama.
std::unique_ptr<Stack> BuildPreNormStack(Builder& builder, const StackSpec& spec);

}  // namespace hadal
