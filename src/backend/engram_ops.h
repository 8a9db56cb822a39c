// Arguments of the ops of Engram, V4.1's memory of n-grams. `reference/` defines what they compute,
// and dense_ops.h has the conventions.
#pragma once

#include <array>
#include <cstdint>

#include "backend/batch.h"
#include "base/tensor.h"

namespace hadal {

class RowTable;

inline constexpr int kMaxNgram = 8;
inline constexpr int kMaxNgramColumns = 64;

// Takes the n-grams that end at a token, from two tokens long to `order`, to `heads` rows of a
// table each. Such a column has a range of rows to itself, and their number is a prime.
struct NgramHash {
  int order = 0;
  int heads = 0;
  std::array<uint64_t, kMaxNgram> multipliers = {};
  std::array<int32_t, kMaxNgramColumns> primes = {};

  HADAL_HOST_DEVICE int columns() const { return (order - 1) * heads; }

  // class_at(i) is the class of the token that lies i positions back. It is called with 0, 1 and so
  // on.
  template <typename ClassAt>
  HADAL_HOST_DEVICE int32_t Row(int column, const ClassAt& class_at) const {
    uint64_t hash = 0;
    for (int age = 0; age < column / heads + 2; ++age) hash ^= class_at(age) * multipliers[age];
    auto row = static_cast<int32_t>(hash % primes[column]);
    for (int earlier = 0; earlier < column; ++earlier) row += primes[earlier];
    return row;
  }
};

// The rows of a table that each token's n-grams select, side by side.
struct LookUpNgramsArgs {
  const int32_t* tokens = nullptr;   // [T]
  const int32_t* classes = nullptr;  // [vocabulary]
  int32_t pad_token = 0;             // Stands before the first position, and for idle rows.
  NgramHash hash;
  RingCache recent;           // kF32, width 1, holding classes as i32. A token reads hash.order.
  RowTable* table = nullptr;  // In host memory.
  Tensor out;                 // [T, hash.columns() * table->width()], act
};

// Each stream gains sigmoid(sign(z) * sqrt(max(|z|, 1e-6))) * value, where z is the sum over
// norm(stream) * stream_gain * norm(key) * key_gain, over sqrt(d).
struct AddMemoryArgs {
  Tensor streams;                       // [T, kStreams * d], act; updated in place
  Tensor memory;                        // [T, (kStreams + 1) * d], act: the keys, then the value
  const float* stream_gains = nullptr;  // [kStreams, d]
  const float* key_gains = nullptr;     // [kStreams, d]
  float eps = 0;
};

}  // namespace hadal
