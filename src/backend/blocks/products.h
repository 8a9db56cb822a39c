// The CPU's products with weights in block formats (units.h), for the CPU back end and for the
// experts that a GPU leaves to the host. Each runs on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/blocks/units.h"

namespace hadal::blocks {

inline constexpr int kProductRows = 2 * kUnitRows;

// The inputs that meet a sub-block, rounded to 8 bits.
struct Input {
  int8_t values[kSubBlockCols];
  int32_t negated_sums[3];  // Of each half of the values, and of all.
  float scale;
};

// Two adjacent strips times some tokens.
struct Product {
  WeightFormat format;
  int cols;
  const std::byte* units;
  int64_t strip_bytes;    // From the first strip to the second.
  const std::byte* next;  // The `units` that this thread takes next; null if that is not known.
  const Input* const* inputs;
  int num_tokens;
  float* sums;  // [num_tokens, kProductRows]
};

struct Products {
  void (*multiply)(const Product& product);
  void (*round)(const float* values, int count, Input* inputs);  // `count` inputs.
};

// The first two are for x86-64, and the first needs VNNI and VBMI.
extern const Products kAvx512Products;
extern const Products kAvx2Products;
extern const Products kPortableProducts;

}  // namespace hadal::blocks
