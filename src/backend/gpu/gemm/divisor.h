#pragma once

#include <bit>
#include <cstdint>

#include "base/portable.h"

namespace hadal::gpu {

// Divides numbers below 2^31 by a product and a shift. A real division takes some 30 instructions,
// which a block would spend before it fetches any weight.
struct Divisor {
  int value;
  int shift;
  uint32_t factor;

  static Divisor Of(int value) {
    const int shift = std::bit_width(static_cast<uint32_t>(value - 1));
    return {value, shift, static_cast<uint32_t>((((1ULL << shift) - value) << 32) / value + 1)};
  }
  HADAL_HOST_DEVICE int Quotient(uint32_t number) const {
    return static_cast<int>((static_cast<uint32_t>(uint64_t{number} * factor >> 32) + number) >>
                            shift);
  }
};

}  // namespace hadal::gpu
