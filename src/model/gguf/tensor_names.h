// The tensors of a GGUF model, under the names that the layers know from the safetensors releases.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "checkpoint/gguf/model.h"
#include "model/config.h"

namespace hadal {

// Stands for every expert's number, since they share a tensor.
inline constexpr std::string_view kAnyExpert = "*";

// How the converter has stored one published tensor.
struct GgufWeight {
  enum class Form {
    kWhole,
    kExperts,     // One after the other.
    kFusedGates,  // Likewise, with each one's gate rows followed by its up rows.
    kFusedUps,
    kLeftHalf,  // Of each row.
    kRightHalf,
    kPairedRows,  // In each head, the rows that rotate together are neighbours.
    kTwoHalves,   // `tensor` has the first rows, and `second` the rest.
    kOnes,        // It has been multiplied into another.
  };

  const GgufTensor* tensor = nullptr;
  Form form = Form::kWhole;
  const GgufTensor* second = nullptr;
  const GgufTensor* scale = nullptr;  // Multiplies the matrix, or each expert's.
  bool used = false;
};

// By GgufWeightKey. A tensor that no rule knows is there too, so that it is refused as unused.
using GgufWeights = std::map<std::string, GgufWeight, std::less<>>;

// A published name with "." in place of ".weight", or after it if it has none.
std::string GgufWeightKey(std::string_view name);

// The Engram tables and constants are left to GgufEngram.
GgufWeights NameGgufTensors(const GgufModel& model, Architecture architecture);

// What a GGUF file calls the tensor with this key, as far as the rules tell. For messages.
std::string GgufNameOf(std::string_view key, Architecture architecture);

}  // namespace hadal
