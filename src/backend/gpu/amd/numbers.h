// The narrow number formats, by integer arithmetic. gfx90a has no FP8, and gfx942's (FNUZ) has
// another bias and no negative zero, so neither chip's conversions fit the checkpoints' E4M3.
#pragma once

#include <bit>
#include <cstdint>

namespace hadal::gpu::amd {

// Drops the low `bits` bits, to nearest and ties to even.
constexpr uint32_t RoundAway(uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

constexpr uint32_t RoundToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits & 0x7fffffffU) > 0x7f800000U ? 0x7fff : RoundAway(bits, 16);
}

// Saturates.
constexpr uint32_t RoundToE4m3(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 31 << 7;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
  const auto magnitude = std::bit_cast<float>(bits);
  if (bits > 0x7f800000U) return 0x7f;
  if (magnitude >= 448) return sign | 0x7e;
  // The last bit of 2^14 is worth one subnormal step, so the addition does the rounding.
  if (magnitude < 0x1p-6F) return sign | (std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 15);
  return sign | RoundAway(bits - (120U << 23), 20);
}

// The E4M3 in bytes 0 and 2, as two BF16 that are 2^120 times too small.
constexpr uint32_t PlaceE4m3(uint32_t bytes) {
  return (bytes & 0x00800080U) << 8 | (bytes & 0x007f007fU) << 4;
}

constexpr float LowBf16(uint32_t pair) { return std::bit_cast<float>(pair << 16); }
constexpr float HighBf16(uint32_t pair) { return std::bit_cast<float>(pair & 0xffff0000U); }

// The products are exact, so there is nothing to round. Subnormal inputs must not be flushed.
constexpr uint32_t MultiplyExactly(uint32_t a, uint32_t b) {
  return std::bit_cast<uint32_t>(LowBf16(a) * LowBf16(b)) >> 16 |
         (std::bit_cast<uint32_t>(HighBf16(a) * HighBf16(b)) & 0xffff0000U);
}

}  // namespace hadal::gpu::amd
