// Matrix products in which each of a wavefront's 64 lanes has work of its own (CDNA 2 and 3).
//
// `Chip` is as in warps.h.
#pragma once

#include "backend/gpu/amd/warps.h"

namespace hadal::gpu::amd {

inline constexpr int kWaveRows = 16;  // Of weights, and of tokens.
inline constexpr int kQuarterPairs = 16;

template <typename Chip>
struct Waves {
  // A lane has 32 adjacent columns of one row of weights, and the same of one token.
  HADAL_DEVICE static int Row() { return Chip::Lane() % kWaveRows; }
  HADAL_DEVICE static int Quarter() { return Chip::Lane() / kWaveRows; }
  // Its sums are those of that token, and of four rows from this one on.
  HADAL_DEVICE static int FirstSumRow() { return 4 * Quarter(); }

  // Adds the products of 16 x 128 weights and 16 tokens. A dot product does not care about the
  // order of its terms, so each instruction takes four columns of every quarter.
  template <MatrixType kType>
  HADAL_DEVICE static void Multiply(float (&sums)[4], const uint32_t (&weights)[kQuarterPairs],
                                    const uint32_t (&inputs)[kQuarterPairs]) {
    std::array<float, 4> d = {sums[0], sums[1], sums[2], sums[3]};
    for (int i = 0; i < kQuarterPairs; i += 2)
      d = Chip::template Mfma<kType>({weights[i], weights[i + 1]}, {inputs[i], inputs[i + 1]}, d);
    for (int i = 0; i < 4; ++i) sums[i] = d[i];
  }
};

}  // namespace hadal::gpu::amd
