#include "backend/reference/cache_entry.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/numeric.h"
#include "checkpoint/stored_matrix.h"

namespace hadal::reference {
namespace {

// Walsh-Hadamard in natural order, scaled to be orthogonal.
std::array<float, kIndexDim> Hadamard(std::span<const float> values) {
  std::array<float, kIndexDim> x;
  std::ranges::copy(values, x.begin());
  for (int distance = 1; distance < kIndexDim; distance *= 2) {
    for (int first = 0; first < kIndexDim; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float difference = x[i] - x[i + distance];
        x[i] += x[i + distance];
        x[i + distance] = difference;
      }
    }
  }
  for (float& value : x) value *= 1 / std::sqrt(float{kIndexDim});
  return x;
}

void EncodeBf16(std::span<const float> values, std::byte* out) {
  std::ranges::transform(values, reinterpret_cast<uint16_t*>(out), FloatToBf16);
}

void DecodeBf16(const std::byte* in, std::span<float> values) {
  const auto* bits = reinterpret_cast<const uint16_t*>(in);
  std::transform(bits, bits + values.size(), values.begin(), Bf16ToFloat);
}

// Writes the scale of a group whose largest magnitude is `largest`, and returns it.
float EncodeScale(const PackedLayout& layout, float largest, int group, uint8_t* scales) {
  if (layout.scale_dtype == DType::kE4m3) {
    constexpr float kLeastE4m3 = 0x1p-9F;
    scales[group] = FloatToE4m3(std::max(largest / kE2m1Max, kLeastE4m3));
    return E4m3ToFloat(scales[group]);
  }
  const uint8_t exponent = CeilToE8m0(largest / (layout.narrow_bits == 8 ? kE4m3Max : kE2m1Max));
  const float scale = E8m0ToFloat(exponent);
  if (layout.scale_dtype == DType::kE8m0) {
    scales[group] = exponent;
  } else {
    std::memcpy(scales + group * sizeof(scale), &scale, sizeof(scale));
  }
  return scale;
}

void EncodePacked(const PackedLayout& layout, std::span<const float> values, std::byte* entry) {
  const bool fp8 = layout.narrow_bits == 8;
  auto* bytes = reinterpret_cast<uint8_t*>(entry);
  for (int group = 0; group < layout.num_narrow / layout.group_size; ++group) {
    const int first = group * layout.group_size;
    const int end = first + layout.group_size;
    float largest = fp8 ? 1e-4F : kE2m1Max * 0x1p-126F;
    for (int i = first; i < end; ++i) largest = std::max(largest, std::fabs(values[i]));
    const float scale = EncodeScale(layout, largest, group, bytes + layout.scales_offset);
    if (fp8) {
      for (int i = first; i < end; ++i) bytes[i] = FloatToE4m3(values[i] / scale);
    } else {
      for (int i = first; i < end; i += 2) {
        bytes[i / 2] = FloatToE2m1(values[i] / scale) | FloatToE2m1(values[i + 1] / scale) << 4;
      }
    }
  }
  EncodeBf16(values.subspan(layout.num_narrow), entry + layout.bf16_offset);
}

void DecodePacked(const PackedLayout& layout, const std::byte* entry, std::span<float> values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(entry);
  for (int first = 0; first < layout.num_narrow; first += layout.group_size) {
    const float scale =
        LoadFloat(entry + layout.scales_offset, layout.scale_dtype, first / layout.group_size);
    for (int i = first; i < first + layout.group_size; ++i) {
      values[i] = scale * (layout.narrow_bits == 8 ? E4m3ToFloat(bytes[i])
                                                   : E2m1ToFloat(bytes[i / 2] >> (i % 2 * 4) & 15));
    }
  }
  DecodeBf16(entry + layout.bf16_offset, values.subspan(layout.num_narrow));
}

}  // namespace

PackedLayout LayoutOf(CacheFormat packed_format) {
  switch (packed_format) {
    case CacheFormat::kLatentFp8:
      return {512, 8, 128, DType::kF32, 512, 528};
    case CacheFormat::kEntryFp8:
      return {448, 8, 64, DType::kE8m0, 576, 448};
    case CacheFormat::kIndexFp8:
      return {128, 8, 128, DType::kF32, 128, 132};
    case CacheFormat::kIndexFp4:
    case CacheFormat::kKeyFp4:
      return {128, 4, 32, DType::kE8m0, 64, 68};
    case CacheFormat::kWindowFp8:
      return {512, 8, 32, DType::kE8m0, 512, 528};
    case CacheFormat::kEntryFp4:
      return {512, 4, 16, DType::kE4m3, 256, 288};
    case CacheFormat::kF32:
    case CacheFormat::kBf16:
      break;
  }
  Fail(ErrorCode::kInternal, "a plain cache format has no packed layout");
}

void EncodeEntry(CacheFormat format, std::span<const float> values, std::byte* entry) {
  switch (format) {
    case CacheFormat::kF32:
      std::memcpy(entry, values.data(), values.size_bytes());
      return;
    case CacheFormat::kBf16:
      return EncodeBf16(values, entry);
    case CacheFormat::kIndexFp8:
    case CacheFormat::kIndexFp4:
      return EncodePacked(LayoutOf(format), Hadamard(values), entry);
    case CacheFormat::kLatentFp8:
    case CacheFormat::kEntryFp8:
    case CacheFormat::kWindowFp8:
    case CacheFormat::kEntryFp4:
    case CacheFormat::kKeyFp4:
      return EncodePacked(LayoutOf(format), values, entry);
  }
}

void DecodeEntry(CacheFormat format, const std::byte* entry, std::span<float> values) {
  switch (format) {
    case CacheFormat::kF32:
      std::memcpy(values.data(), entry, values.size_bytes());
      return;
    case CacheFormat::kBf16:
      return DecodeBf16(entry, values);
    case CacheFormat::kLatentFp8:
    case CacheFormat::kEntryFp8:
    case CacheFormat::kIndexFp8:
    case CacheFormat::kIndexFp4:
    case CacheFormat::kWindowFp8:
    case CacheFormat::kEntryFp4:
    case CacheFormat::kKeyFp4:
      return DecodePacked(LayoutOf(format), entry, values);
  }
}

void RoundLikeEntry(CacheFormat format, std::span<float> values) {
  alignas(float) std::array<std::byte, EntryBytes(CacheFormat::kF32, kLatentDim)> entry;
  EncodeEntry(format, values, entry.data());
  DecodeEntry(format, entry.data(), values);
}

}  // namespace hadal::reference
