// Scans, maxima and radix selection over a one-dimensional block. All its threads call each
// function together.
#pragma once

#include <cstdint>

#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// An integer that sorts as `value` does. Both zeros give the same one.
__device__ inline uint32_t OrderedBits(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0F));
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ inline float FromOrderedBits(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

// The sum over this lane and those before it.
template <typename T>
__device__ inline T WarpPrefixSum(T value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, step);
    if (LaneIndex() >= step) value += earlier;
  }
  return value;
}

// WarpSum, in one instruction where there is one.
__device__ inline uint32_t WarpTotal(uint32_t value) { return __reduce_add_sync(kAllLanes, value); }
__device__ inline uint64_t WarpTotal(uint64_t value) { return WarpSum(value); }

template <typename T>
struct Scan {
  T before;  // The sum over the earlier threads.
  T total;
};

template <typename T>
__device__ inline Scan<T> BlockScan(T value) {
  __shared__ T warp_totals[kWarpSize];
  const T through = WarpPrefixSum(value);
  __syncthreads();  // An earlier call may still be reading `warp_totals`.
  if (LaneIndex() == kWarpSize - 1) warp_totals[WarpIndex()] = through;
  __syncthreads();
  const T own = LaneIndex() < blockDim.x / kWarpSize ? warp_totals[LaneIndex()] : T{0};
  const T warps = WarpPrefixSum(own);
  return {__shfl_sync(kAllLanes, warps - own, WarpIndex()) + through - value,
          __shfl_sync(kAllLanes, warps, kWarpSize - 1)};
}

// The maximum of unsigned values, in every thread.
template <typename T>
__device__ inline T BlockMax(T value) {
  __shared__ T partial[kWarpSize];
  value = WarpMax(value);
  __syncthreads();  // An earlier call may still be reading `partial`.
  if (LaneIndex() == 0) partial[WarpIndex()] = value;
  __syncthreads();
  return WarpMax(LaneIndex() < blockDim.x / kWarpSize ? partial[LaneIndex()] : T{0});
}

inline constexpr int kRadixBits = 11;
inline constexpr int kRadixBins = 1 << kRadixBits;

// Keys above `key` weigh less than the target, and with those equal to it they reach it.
template <typename T>
struct Cut {
  uint32_t key;
  T quota;  // Keys equal to `key` are inside the cut until they weigh this much.
};

__device__ inline void AddToBin(uint32_t& bin, uint32_t weight) { atomicAdd(&bin, weight); }

// Shared memory adds only 32 bits in one step, so the carry follows separately.
__device__ inline void AddToBin(uint64_t& bin, uint32_t weight) {
  auto* halves = reinterpret_cast<uint32_t*>(&bin);
  if (atomicAdd(halves, weight) > ~weight) atomicAdd(halves + 1, 1);
}

// Finds where the largest keys reach a target weight, in at most three passes and without sorting.
// Weights are integers, so the result does not depend on the order of the additions.
//
// visit(add) calls add(key, weight) for this thread's share of the keys, and may skip those that
// cannot matter. target_of(total weight) is between 1 and that total. `bins` is shared memory, and
// the block's size is a power of two. It is faster if kThreads says which.
template <int kThreads = 0, typename T, typename Visit, typename Target>
__device__ inline Cut<T> FindCut(T (&bins)[kRadixBins], Visit visit, Target target_of) {
  __shared__ T warp_totals[kWarpSize];
  __shared__ Cut<T> found;
  __shared__ bool takes_whole_bin;
  const int bins_per_thread = kRadixBins / (kThreads > 0 ? kThreads : blockDim.x);
  T* own_bins = bins + kRadixBins - (threadIdx.x + 1) * bins_per_thread;  // Highest first.
  Cut<T> cut = {0, 0};
  uint32_t known_bits = 0;
  for (int i = 0; i < bins_per_thread; ++i) own_bins[i] = 0;
  __syncthreads();
  for (int shift = 32 - kRadixBits;; shift = max(shift - kRadixBits, 0)) {
    visit([&](uint32_t key, uint32_t weight) {
      if ((key & known_bits) == cut.key) AddToBin(bins[(key >> shift) % kRadixBins], weight);
    });
    __syncthreads();
    T own = 0;
    for (int i = 0; i < bins_per_thread; ++i) own += own_bins[i];
    const T in_warp = WarpTotal(own);
    if (LaneIndex() == 0) warp_totals[WarpIndex()] = in_warp;
    __syncthreads();
    const T listed = LaneIndex() < blockDim.x / kWarpSize ? warp_totals[LaneIndex()] : T{0};
    if (known_bits == 0) cut.quota = target_of(WarpTotal(listed));
    T before = WarpTotal(LaneIndex() < WarpIndex() ? listed : T{0});
    if (before < cut.quota && cut.quota <= before + in_warp) {  // One warp looks closer.
      before += WarpPrefixSum(own) - own;
      if (before < cut.quota && cut.quota <= before + own) {
        T quota = cut.quota - before;
        const T* bin = own_bins + bins_per_thread - 1;
        while (quota > *bin) quota -= *bin--;
        found = {cut.key | static_cast<uint32_t>(bin - bins) << shift, quota};
        takes_whole_bin = quota == *bin;
      }
    }
    for (int i = 0; i < bins_per_thread; ++i) own_bins[i] = 0;
    __syncthreads();
    cut = found;
    if (shift == 0 || takes_whole_bin) return cut;
    known_bits = ~0U << shift;
  }
}

}  // namespace hadal::gpu
