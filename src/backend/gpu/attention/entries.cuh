// Where cache entries are, and how one warp normalises, rotates and stores one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_ops.h"
#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// The parts of the packed entries, in bytes from their start.
inline constexpr int kLatentFp8Scales = kLatentDim;
inline constexpr int kLatentFp8Rope = kLatentDim + 4 * sizeof(float);
inline constexpr int kEntryFp8Rope = kLatentDim - kRopeDim;
inline constexpr int kEntryFp8Scales = kEntryFp8Rope + kRopeDim * sizeof(Bf16);
inline constexpr int kWindowFp8Scales = kLatentDim;
inline constexpr int kEntryFp4Scales = kLatentDim / 2;

__device__ inline int PageShift(const PagedCache& cache) {
  return __ffs(kPageTokens) - __ffs(cache.ratio);
}

// An entry's place among all of the cache, given its page.
__device__ inline int64_t PlaceOnPage(const PagedCache& cache, int page, int index) {
  return (int64_t{page} << PageShift(cache)) + (index & ((1 << PageShift(cache)) - 1));
}

// `pages` is the sequence's row of the page table.
__device__ inline int64_t PagedPlace(const PagedCache& cache, const int32_t* pages, int index) {
  return PlaceOnPage(cache, pages[index >> PageShift(cache)], index);
}

__device__ inline int64_t RingPlace(const RingCache& ring, int slot, int position) {
  return int64_t{slot} * ring.capacity + position % ring.capacity;
}

__device__ inline std::byte* PagedEntry(const PagedCache& cache, const int32_t* pages, int index) {
  return static_cast<std::byte*>(cache.data) +
         PagedPlace(cache, pages, index) * EntryBytes(cache.format, cache.width);
}

__device__ inline std::byte* RingEntry(const RingCache& ring, int slot, int position) {
  return static_cast<std::byte*>(ring.data) +
         RingPlace(ring, slot, position) * EntryBytes(ring.format, ring.width);
}

// The rotation of one RoPE pair.
struct alignas(8) Turn {
  float cosine;
  float sine;

  __device__ void Apply(float& x, float& y) const {
    const float turned = x * cosine - y * sine;
    y = x * sine + y * cosine;
    x = turned;
  }
  __device__ Turn Inverse() const { return {cosine, -sine}; }
};

// Angles reach a million radians, where the hardware's sine is useless. Reducing them in double
// precision is as exact as sincosf, without that function's stack frame.
__device__ inline Turn TurnOf(const Rope& rope, int position, int pair) {
  constexpr double kTurnsPerRadian = 0.15915494309189535;
  const double turns = kTurnsPerRadian * (static_cast<float>(position) * rope.frequencies[pair]);
  Turn turn;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &turn.sine, &turn.cosine);
  return {turn.cosine * rope.magnitude, turn.sine * rope.magnitude};
}

// The E8M0 code of the scale for an E4M3 group whose largest magnitude is `peak`.
__device__ inline uint32_t E4m3ScaleCode(float peak) {
  // 448 is 1.75 * 2^8, so the exponent goes up when the mantissa exceeds 1.75.
  return ((__float_as_uint(fmaxf(peak, 1e-4F)) + 0x1fffffU) >> 23) - 8;
}

// This lane's values as E4M3, with the scale that the lanes of each kGroup columns share.
template <int kGroup>
__device__ inline uint2 QuantizeRun(const float (&v)[8], uint32_t& scale_code) {
  float peak = 0;
#pragma unroll
  for (const float value : v) peak = fmaxf(peak, fabsf(value));
  scale_code = E4m3ScaleCode(WarpMax<kGroup / 8>(peak));
  const float inverse = __uint_as_float((254 - scale_code) << 23);
  return {PackE4m3(v[0] * inverse, v[1] * inverse, v[2] * inverse, v[3] * inverse),
          PackE4m3(v[4] * inverse, v[5] * inverse, v[6] * inverse, v[7] * inverse)};
}

// Rounds this lane's values as a kWindowFp8 entry would.
__device__ inline void RoundLikeWindowFp8(float (&values)[8]) {
  uint32_t scale_code;
  const uint2 bytes = QuantizeRun<32>(values, scale_code);
  const float scale = __uint_as_float(scale_code << 23);
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 rounded = UnpackE4m3((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8);
    values[i] = rounded.x * scale;
    values[i + 1] = rounded.y * scale;
  }
}

// The nearest value on E2M1's grid, for a magnitude of at most 6.
__device__ inline float RoundToE2m1(float value) {
  // Adding a number whose last bit is worth one step of the grid does the rounding.
  const uint32_t exponent = __float_as_uint(fmaxf(fabsf(value), 1.0F)) & 0x7f800000U;
  const float rounder = __uint_as_float(exponent + (22 << 23) + 0x400000U);
  return __fsub_rn(__fadd_rn(value, rounder), rounder);
}

// The four bits of a value on that grid.
__device__ inline uint32_t E2m1Code(float value) {
  const uint32_t bits = __float_as_uint(value * 0x1p-126F);
  return (bits >> 22 & 7) | (bits >> 28 & 8);
}

// kLatentDim values spread over a warp. All lanes call every method together.
struct WarpVector {
  static constexpr int kRuns = kLatentDim / (8 * kWarpSize);

  // The first of the eight columns that this lane holds in `run`.
  __device__ static int Column(int run) { return 8 * (run * kWarpSize + LaneIndex()); }

  template <typename T>
  __device__ static WarpVector Load(const T* source) {
    WarpVector vector;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) Load8(source + Column(run), vector.values[run]);
    return vector;
  }

  // RMSNorm without a gain.
  __device__ void Normalize(float eps) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) squares += values[i / 8][i % 8] * values[i / 8][i % 8];
    const float factor = rsqrtf(WarpSum(squares) / kLatentDim + eps);
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) values[i / 8][i % 8] *= factor;
  }

  __device__ void Multiply(const WarpVector& gain) {
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) values[i / 8][i % 8] *= gain.values[i / 8][i % 8];
  }

  // Interleaved RoPE on the last kRopeDim values. Lane i brings the turn of pair i.
  __device__ void RotateTail(Turn own) {
    const int first_pair = (Column(kRuns - 1) - (kLatentDim - kRopeDim)) / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lane = max(first_pair, 0) + i;
      const Turn turn = {__shfl_sync(kAllLanes, own.cosine, lane),
                         __shfl_sync(kAllLanes, own.sine, lane)};
      if (first_pair >= 0) turn.Apply(values[kRuns - 1][2 * i], values[kRuns - 1][2 * i + 1]);
    }
  }

  __device__ void Store(Bf16* destination) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) Store8(destination + Column(run), values[run]);
  }

  float values[kRuns][8];
};

// Stores a V4 entry, already normalised and rotated, as kBf16 or kEntryFp8.
__device__ inline void StoreEntry(const WarpVector& vector, CacheFormat format, std::byte* entry) {
  if (format == CacheFormat::kBf16) {
    vector.Store(reinterpret_cast<Bf16*>(entry));
    return;
  }
#pragma unroll
  for (int run = 0; run < WarpVector::kRuns; ++run) {
    const int column = WarpVector::Column(run);
    uint32_t scale_code;
    const uint2 bytes = QuantizeRun<64>(vector.values[run], scale_code);
    if (column < kEntryFp8Rope) {
      *reinterpret_cast<uint2*>(entry + column) = bytes;
    } else {
      const uint4 tail = Pack8(vector.values[run]);
      auto* halves = reinterpret_cast<uint2*>(entry + 2 * column - kEntryFp8Rope);
      halves[0] = {tail.x, tail.y};
      halves[1] = {tail.z, tail.w};
      scale_code = 0;  // The padding byte.
    }
    if (column % 64 == 0) entry[kEntryFp8Scales + column / 64] = static_cast<std::byte>(scale_code);
  }
}

// The same for V4.1's kWindowFp8,
__device__ inline void StoreWindowFp8(const WarpVector& vector, std::byte* entry) {
#pragma unroll
  for (int run = 0; run < WarpVector::kRuns; ++run) {
    const int column = WarpVector::Column(run);
    uint32_t scale_code;
    *reinterpret_cast<uint2*>(entry + column) = QuantizeRun<32>(vector.values[run], scale_code);
    if (column % 32 == 0)
      entry[kWindowFp8Scales + column / 32] = static_cast<std::byte>(scale_code);
  }
}

// and for its kEntryFp4.
__device__ inline void StoreEntryFp4(const WarpVector& vector, std::byte* entry) {
#pragma unroll
  for (int run = 0; run < WarpVector::kRuns; ++run) {
    const int column = WarpVector::Column(run);
    float peak = 0;
#pragma unroll
    for (const float value : vector.values[run]) peak = fmaxf(peak, fabsf(value));
    const uint32_t scale_code = PackE4m3(fmaxf(WarpMax<2>(peak) / 6, 0x1p-9F), 0, 0, 0);
    const float scale = UnpackE4m3(scale_code).x;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      word |= E2m1Code(RoundToE2m1(fminf(fmaxf(vector.values[run][i] / scale, -6), 6))) << 4 * i;
    }
    *reinterpret_cast<uint32_t*>(entry + column / 2) = word;
    if (column % 16 == 0) entry[kEntryFp4Scales + column / 16] = static_cast<std::byte>(scale_code);
  }
}

}  // namespace hadal::gpu
