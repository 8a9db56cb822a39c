// Finding the best token of a row of logits.
#pragma once

#include <cstdint>

#include "backend/gpu/core/block.cuh"

namespace hadal::gpu {

// A value and a token in one integer. The larger has the higher value, or else the lower id, and
// every one is above kNoCandidate.
using Candidate = uint64_t;
inline constexpr Candidate kNoCandidate = 0;

// NaN counts as the lowest value.
__device__ inline Candidate MakeCandidate(float value, int token) {
  return Candidate{OrderedBits(fmaxf(value, -kInfinity))} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline int TokenOf(Candidate candidate) { return ~static_cast<uint32_t>(candidate); }
__device__ inline float ValueOf(Candidate candidate) { return FromOrderedBits(candidate >> 32); }

// Calls visit(token, row[token]) for token = first, first + step, ... below `end`, with several
// loads in flight.
template <typename Visit>
__device__ inline void ForEachLogit(const float* row, int first, int end, int step, Visit visit) {
  constexpr int kInFlight = 4;
  for (; first < end; first += kInFlight * step) {
    float logits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      logits[i] = first + i * step < end ? row[first + i * step] : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < end) visit(first + i * step, logits[i]);
    }
  }
}

}  // namespace hadal::gpu
