// Decoding and element-wise kernels. Included once for each instruction set.
#if defined(HADAL_CPU_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HADAL_CPU_VECTORS_INL_H_
#undef HADAL_CPU_VECTORS_INL_H_
#else
#define HADAL_CPU_VECTORS_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <array>
#include <cmath>

#include "backend/cpu/kernels.h"
#include "base/numeric.h"

HWY_BEFORE_NAMESPACE();
namespace hadal::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, kMaxLanes>;
using Floats = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr int kLanes = hn::MaxLanes(kFloats);

// Each format loads one vector. The true values are kFactor times as large.
struct F32Values {
  using Stored = float;
  static constexpr float kFactor = 1;
  static HWY_INLINE Floats Load(const Stored* values) { return hn::LoadU(kFloats, values); }
};

template <typename Half>
struct HalfValues {
  using Stored = Half;
  static constexpr float kFactor = 1;
  static HWY_INLINE Floats Load(const Stored* values) {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<Half, FloatTag>(), values));
  }
};

// Goes through F16, whose subnormals the hardware converts at full speed.
struct E4m3Values {
  using Stored = int8_t;
  static constexpr float kFactor = 256;  // The exponent's bias is 7, and F16's is 15.
  static HWY_INLINE Floats Load(const Stored* values) {
    const hn::Rebind<int16_t, FloatTag> words;
    const auto extended = hn::PromoteTo(words, hn::LoadU(hn::Rebind<int8_t, FloatTag>(), values));
    const auto bits = hn::AndNot(hn::Set(words, 0x4000), hn::ShiftLeft<7>(extended));
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits));
  }
};

template <typename Values>
HWY_INLINE void DecodeValues(const typename Values::Stored* values, int count, float scale,
                             float* out) {
  const Floats factor = hn::Set(kFloats, scale * Values::kFactor);
  for (int i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::Mul(Values::Load(values + i), factor), kFloats, out + i);
  }
}

HWY_INLINE float ScaleOf(const EncodedRun& run, int group) {
  if (run.scales == nullptr) return 1;
  if (run.scale_dtype == DType::kF32) return reinterpret_cast<const float*>(run.scales)[group];
  if (run.scale_dtype == DType::kE4m3)
    return E4m3ToFloat(std::to_integer<uint8_t>(run.scales[group]));
  return std::bit_cast<float>(std::to_integer<uint32_t>(run.scales[group]) << 23);
}

template <typename Values>
void DecodeGroups(const EncodedRun& run, float* out) {
  const auto* values = reinterpret_cast<const typename Values::Stored*>(run.values);
  for (int first = 0, group = 0; first < run.count; first += run.group_size, ++group) {
    DecodeValues<Values>(values + first, run.group_size, ScaleOf(run, group), out + first);
  }
}

inline void DecodeE2m1Groups(const EncodedRun& run, float* out) {
  static const auto kPairs = [] {
    std::array<std::array<float, 2>, 256> pairs;
    for (int i = 0; i < 256; ++i) pairs[i] = {E2m1ToFloat(i & 15), E2m1ToFloat(i >> 4)};
    return pairs;
  }();
  for (int i = 0; i < run.count / 2; ++i) {
    hwy::CopyBytes<2 * sizeof(float)>(kPairs[std::to_integer<int>(run.values[i])].data(),
                                      out + 2 * i);
  }
  EncodedRun unscaled = run;
  unscaled.values = reinterpret_cast<const std::byte*>(out);
  DecodeGroups<F32Values>(unscaled, out);
}

inline void Decode(const EncodedRun& run, float* out) {
  switch (run.format) {
    case WeightFormat::kF32:
      return DecodeGroups<F32Values>(run, out);
    case WeightFormat::kBf16:
      return DecodeGroups<HalfValues<hwy::bfloat16_t>>(run, out);
    case WeightFormat::kF16:
      return DecodeGroups<HalfValues<hwy::float16_t>>(run, out);
    case WeightFormat::kMxfp4:
      return DecodeE2m1Groups(run, out);
    case WeightFormat::kFp8Block:
    case WeightFormat::kFp8SmallBlock:
    case WeightFormat::kFp8Channel:
      return DecodeGroups<E4m3Values>(run, out);
    default:
      HWY_ABORT("a block format is no run of values");
  }
}

// Results too small to matter become 0: arithmetic on subnormals is slow.
HWY_INLINE Floats ExpOrZero(Floats x) {
  const Floats least = hn::Set(kFloats, -60);
  return hn::IfThenZeroElse(hn::Lt(x, least), hn::Exp(kFloats, hn::Max(x, least)));
}

inline void SwiGlu(float* gate, const float* up, int count, float limit) {
  const Floats most = hn::Set(kFloats, limit > 0 ? limit : HUGE_VALF);
  for (int i = 0; i < count; i += kLanes) {
    const Floats g = hn::Min(most, hn::LoadU(kFloats, gate + i));
    const Floats u = hn::Max(hn::Neg(most), hn::Min(most, hn::LoadU(kFloats, up + i)));
    const Floats exponential = ExpOrZero(hn::Min(hn::Neg(g), hn::Set(kFloats, 60)));
    hn::StoreU(hn::Div(hn::Mul(g, u), hn::Add(hn::Set(kFloats, 1), exponential)), kFloats,
               gate + i);
  }
}

inline void StepSoftmax(const SoftmaxStep& step) {
  for (int col = 0; col < step.cols; col += kLanes) {
    float* scores = step.scores + col;
    const Floats previous = hn::LoadU(kFloats, step.largest + col);
    Floats largest = previous;
    for (int row = 0; row < step.rows; ++row) {
      largest = hn::Max(largest, hn::LoadU(kFloats, scores + row * step.cols));
    }
    const Floats correction = ExpOrZero(hn::Sub(previous, largest));
    Floats total = hn::Mul(hn::LoadU(kFloats, step.total + col), correction);
    for (int row = 0; row < step.rows; ++row) {
      const Floats weight =
          ExpOrZero(hn::Sub(hn::LoadU(kFloats, scores + row * step.cols), largest));
      hn::StoreU(weight, kFloats, scores + row * step.cols);
      total = hn::Add(total, weight);
    }
    hn::StoreU(largest, kFloats, step.largest + col);
    hn::StoreU(total, kFloats, step.total + col);
    hn::StoreU(correction, kFloats, step.correction + col);
  }
}

inline void SumPositive(const float* x, int rows, int cols, const float* weights, float* out) {
  for (int row = 0; row < rows; ++row) {
    Floats sum = hn::Zero(kFloats);
    for (int col = 0; col < cols; col += kLanes) {
      const Floats positive = hn::Max(hn::LoadU(kFloats, x + row * cols + col), hn::Zero(kFloats));
      sum = hn::MulAdd(positive, hn::LoadU(kFloats, weights + col), sum);
    }
    out[row] = hn::GetLane(hn::SumOfLanes(kFloats, sum));
  }
}

}  // namespace hadal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
