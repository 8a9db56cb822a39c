// Host conversions between float and the narrow number formats. Rounding is to nearest, ties to
// even.
#pragma once

#include <bit>
#include <cstdint>

namespace hadal {

inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kE2m1Max = 6.0F;

inline float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

float F16ToFloat(uint16_t bits);
float E4m3ToFloat(uint8_t bits);
float E2m1ToFloat(uint8_t code);  // The low four bits.
float E8m0ToFloat(uint8_t bits);

// These saturate at the format's largest finite value.
uint16_t FloatToF16(float value);
uint8_t FloatToE4m3(float value);
uint8_t FloatToE2m1(float value);

// The E8M0 code of the smallest power of two that is not below `value`, a positive normal number.
inline uint8_t CeilToE8m0(float value) {
  return static_cast<uint8_t>((std::bit_cast<uint32_t>(value) + 0x7fffffU) >> 23);
}

}  // namespace hadal
