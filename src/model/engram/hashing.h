// The constants of Engram's hash. No checkpoint stores them: they follow from its config.
#pragma once

#include <array>
#include <cstdint>

#include "backend/engram_ops.h"

namespace hadal {

// The least prime above `number`, which is at least 1.
int32_t NextPrime(int32_t number);

// Odd numbers whose product with any class fits 63 bits, as NumPy's default generator draws them
// from the seed 10007 * layer.
std::array<uint64_t, kMaxNgram> NgramMultipliers(int layer, int num_classes);

}  // namespace hadal
