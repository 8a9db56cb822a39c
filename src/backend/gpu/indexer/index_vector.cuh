// The indexer's queries and keys: their rotation, their rounding, and the layout of a page of keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_ops.h"
#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/core/batch_rows.cuh"
#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// The lanes that share a vector of kIndexDim values, eight to a lane.
inline constexpr int kIndexLanes = kIndexDim / 8;
inline constexpr int kFp4GroupLanes = 32 / 8;

__device__ inline int IndexLane() { return threadIdx.x % kIndexLanes; }

// The bytes of a key without its scales.
HADAL_HOST_DEVICE constexpr int KeyValueBytes(CacheFormat format) {
  if (format == CacheFormat::kBf16) return 2 * kIndexDim;
  return format == CacheFormat::kIndexFp8 ? kIndexDim : kIndexDim / 2;
}

// A page holds the values of all its keys, then four bytes of scales for each, so that values can
// be read 16 bytes at a time. In a word of E2M1, value 2i is nibble i and value 2i + 1 is nibble
// i + 4: one mask then yields a pair.
struct KeyAddress {
  std::byte* values;
  uint32_t* scales;
};

// `pages` is the sequence's row of the page table. May precede AwaitInputs().
__device__ inline KeyAddress LocateKey(const PagedCache& cache, const int32_t* pages, int index) {
  const int shift = __ffs(kPageTokens) - __ffs(cache.ratio);
  const int within = index & ((1 << shift) - 1);
  const int value_bytes = KeyValueBytes(cache.format);
  std::byte* page =
      static_cast<std::byte*>(cache.data) +
      LoadBatchValue(pages + (index >> shift)) * (EntryBytes(cache.format, kIndexDim) << shift);
  return {page + within * value_bytes,
          reinterpret_cast<uint32_t*>(page + (value_bytes << shift)) + within};
}

__device__ inline float PowerOfTwo(uint32_t e8m0) { return __uint_as_float(e8m0 << 23); }

// Eight E4M3 values as BF16.
__device__ inline uint4 WidenFp8(uint2 bytes) {
  return {MultiplyBf16(WidenE4m3<0>(bytes.x), kE4m3Correction),
          MultiplyBf16(WidenE4m3<1>(bytes.x), kE4m3Correction),
          MultiplyBf16(WidenE4m3<0>(bytes.y), kE4m3Correction),
          MultiplyBf16(WidenE4m3<1>(bytes.y), kE4m3Correction)};
}

// Eight E2M1 values of a key as BF16, with their E8M0 scale applied.
__device__ inline uint4 WidenFp4(uint32_t word, uint32_t scale_code) {
  constexpr uint32_t kCorrection = 0x7e807e80U;  // 2^126, twice.
  const auto pair = [&](int i) {
    const uint32_t top = word << (12 - 4 * i);
    const uint32_t tiny = (top & 0x80008000U) | (top >> 6 & 0x01c001c0U);
    return MultiplyBf16(MultiplyBf16(tiny, kCorrection), scale_code * 0x00800080U);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// What RoPE does to a lane's values. A whole warp builds it, lane i bringing the turn of pair i.
struct IndexRotation {
  __device__ IndexRotation(IndexRope rope_kind, Turn own)
      : half_split(rope_kind == IndexRope::kHalfSplitFirst) {
    const int first = 8 * IndexLane() - (half_split ? 0 : kIndexDim - kRopeDim);
    const bool rotated = first >= 0 && first < kRopeDim;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = rotated ? first + i : 0;
      const int pair = half_split ? column % (kRopeDim / 2) : column / 2;
      const bool leads = half_split ? column < kRopeDim / 2 : i % 2 == 0;
      const float cosine = __shfl_sync(kAllLanes, own.cosine, pair);
      const float sine = __shfl_sync(kAllLanes, own.sine, pair);
      own_weights[i] = rotated ? cosine : 1;
      partner_weights[i] = rotated ? (leads ? -sine : sine) : 0;
    }
  }

  bool half_split;
  float own_weights[8];
  float partner_weights[8];
};

// kIndexDim values spread over kIndexLanes lanes. All lanes of a warp call every method together.
struct IndexVector {
  template <typename T>
  __device__ static IndexVector Load(const T* source) {
    IndexVector vector;
    Load8(source + 8 * IndexLane(), vector.values);
    return vector;
  }

  __device__ void Center() {
    float sum = 0;
    for (const float value : values) sum += value;
    const float mean = WarpSum<kIndexLanes>(sum) / kIndexDim;
    for (float& value : values) value -= mean;
  }

  __device__ void Normalize(const IndexVector& gain, float eps) {
    float squares = 0;
    for (const float value : values) squares += value * value;
    const float factor = rsqrtf(WarpSum<kIndexLanes>(squares) / kIndexDim + eps);
    for (int i = 0; i < 8; ++i) values[i] *= factor * gain.values[i];
  }

  __device__ void Rotate(const IndexRotation& rotation) {
    float partners[8];
    for (int i = 0; i < 8; ++i) partners[i] = values[i ^ 1];
    if (rotation.half_split) {
      for (int i = 0; i < 8; ++i)
        partners[i] = __shfl_xor_sync(kAllLanes, values[i], kRopeDim / 16);
    }
    for (int i = 0; i < 8; ++i) {
      values[i] = values[i] * rotation.own_weights[i] + partners[i] * rotation.partner_weights[i];
    }
  }

  // The orthonormal Walsh-Hadamard transform.
  __device__ void Transform() {
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if ((i & step) != 0) continue;
        const float sum = values[i] + values[i + step];
        values[i + step] = values[i] - values[i + step];
        values[i] = sum;
      }
    }
#pragma unroll
    for (int step = 1; step < kIndexLanes; step *= 2) {
      const float sign = (IndexLane() & step) != 0 ? -1 : 1;
      for (float& value : values) value = sign * value + __shfl_xor_sync(kAllLanes, value, step);
    }
    Scale(0.08838834764831845F);  // kIndexDim^-1/2
  }

  __device__ void Scale(float factor) {
    for (float& value : values) value *= factor;
  }

  __device__ float Peak() const {
    float peak = 0;
    for (const float value : values) peak = fmaxf(peak, fabsf(value));
    return peak;
  }

  // Divides by the group's scale, whose E8M0 code it returns, and rounds to E2M1's grid.
  __device__ uint32_t RoundToFp4() {
    const float peak = fmaxf(WarpMax<kFp4GroupLanes>(Peak()), 6 * 0x1p-126F);
    // The scale is 2^(exponent - 2) while the significand is at most 1.5.
    const uint32_t code = ((__float_as_uint(peak) + 0x3fffffU) >> 23) - 2;
    Scale(PowerOfTwo(254 - code));
    for (float& value : values) value = RoundToE2m1(value);
    return code;
  }

  // After RoundToFp4().
  __device__ uint32_t PackFp4() const {
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i) word |= E2m1Code(values[i]) << (i / 2 * 4 + i % 2 * 16);
    return word;
  }

  // This lane's values as E4M3, and the scale of the whole vector.
  __device__ uint2 PackFp8(float& scale) const {
    const uint32_t code = E4m3ScaleCode(WarpMax<kIndexLanes>(Peak()));
    scale = PowerOfTwo(code);
    IndexVector scaled = *this;
    scaled.Scale(PowerOfTwo(254 - code));
    const float(&v)[8] = scaled.values;
    return {PackE4m3(v[0], v[1], v[2], v[3]), PackE4m3(v[4], v[5], v[6], v[7])};
  }

  float values[8];
};

// These round and store a rotated key. Every kIndexLanes lanes of the warp hold the same one.
__device__ inline void StoreFp4Key(IndexVector key, KeyAddress address) {
  const int lane = LaneIndex();
  const uint32_t scale_code = key.RoundToFp4();
  if (lane >= kIndexLanes) return;
  reinterpret_cast<uint32_t*>(address.values)[lane] = key.PackFp4();
  if (lane % kFp4GroupLanes == 0) {
    reinterpret_cast<uint8_t*>(address.scales)[lane / kFp4GroupLanes] = scale_code;
  }
}

__device__ inline void StoreKey(IndexVector key, CacheFormat format, KeyAddress address) {
  const int lane = LaneIndex();
  if (format == CacheFormat::kBf16) {
    if (lane < kIndexLanes) reinterpret_cast<uint4*>(address.values)[lane] = Pack8(key.values);
    return;
  }
  key.Transform();
  if (format == CacheFormat::kIndexFp8) {
    float scale;
    const uint2 bytes = key.PackFp8(scale);
    if (lane < kIndexLanes) reinterpret_cast<uint2*>(address.values)[lane] = bytes;
    if (lane == 0) *address.scales = __float_as_uint(scale);
    return;
  }
  StoreFp4Key(key, address);
}

}  // namespace hadal::gpu
