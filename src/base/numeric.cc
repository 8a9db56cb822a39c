#include "base/numeric.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace hadal {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A sign bit, an exponent and a mantissa, with subnormals.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr float kSubnormalStep = 1.0F / (1 << (kBias - 1 + kMantissaBits));

  static float Decode(uint32_t bits) {
    const uint32_t code = bits & (kSign - 1);
    const float magnitude = code >> kMantissaBits == 0
                                ? static_cast<float>(code) * kSubnormalStep
                                : std::bit_cast<float>((code << kDropped) + kRebias);
    return (bits & kSign) != 0 ? -magnitude : magnitude;
  }

  static uint32_t Encode(float value, float largest) {
    const uint32_t sign = std::signbit(value) ? kSign : 0;
    if (std::isnan(value)) return sign | (kSign - 1);
    const float magnitude = std::min(std::fabs(value), largest);
    if (magnitude < kSubnormalStep * (1 << kMantissaBits)) {
      return sign | static_cast<uint32_t>(std::nearbyint(magnitude / kSubnormalStep));
    }
    const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - kRebias;
    return sign | (bits + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1U)) >> kDropped;
  }
};

}  // namespace

float F16ToFloat(uint16_t bits) {
  if ((bits & 0x7c00) != 0x7c00) return Minifloat<5, 10>::Decode(bits);
  if ((bits & 0x3ff) != 0) return kNan;
  return ((bits & 0x8000) != 0 ? -1.0F : 1.0F) * std::numeric_limits<float>::infinity();
}

float E4m3ToFloat(uint8_t bits) {
  return (bits & 0x7f) == 0x7f ? kNan : Minifloat<4, 3>::Decode(bits);
}
float E2m1ToFloat(uint8_t code) { return Minifloat<2, 1>::Decode(code); }

float E8m0ToFloat(uint8_t bits) {
  if (bits == 255) return kNan;
  return bits == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{bits} << 23);
}

uint16_t FloatToF16(float value) { return Minifloat<5, 10>::Encode(value, 65504.0F); }
uint8_t FloatToE4m3(float value) { return Minifloat<4, 3>::Encode(value, kE4m3Max); }
uint8_t FloatToE2m1(float value) { return Minifloat<2, 1>::Encode(value, kE2m1Max); }

}  // namespace hadal
