// The steps of SelectEntries, and the scores that pass between them.
#pragma once

#include <cstdint>

#include "backend/attention_ops.h"
#include "backend/gpu/core/block.cuh"
#include "backend/gpu/core/stream.h"

namespace hadal::gpu {

inline constexpr int kMaxIndexHeads = 64;
inline constexpr int kScoreGroup = 8;
inline constexpr int kScoreRowAlignment = 256;

// Scores as OrderedBits, up to a positive factor, and the largest of each kScoreGroup. Rows are
// written up to the end of their last visible group, in which entries that are not visible are 0.
struct Scores {
  uint32_t* entries = nullptr;  // [rows, stride]
  uint32_t* maxima = nullptr;   // [rows, stride / kScoreGroup]
  int64_t stride = 0;           // A multiple of kScoreRowAlignment.

  Scores From(int row) const {
    return {entries + row * stride, maxima + row * (stride / kScoreGroup), stride};
  }

  // The whole warp calls this. Lanes t, t + 4, ..., t + 28 bring the scores of one group.
  __device__ void Store(int row, int entry, float score, int visible) const {
    const uint32_t key = entry < visible ? OrderedBits(score) : 0;
    uint32_t peak = key;
#pragma unroll
    for (int step = 4; step < 32; step *= 2)
      peak = max(peak, __shfl_xor_sync(kAllLanes, peak, step));
    const uint64_t index = row * stride + entry;
    if ((entry & -kScoreGroup) >= visible) return;
    entries[index] = key;
    if (entry % kScoreGroup == 0) maxima[index / kScoreGroup] = peak;
  }
};

// Adds up each of four values over a run of four lanes, and returns the sum of value t in lane t.
__device__ inline float SumAndScatter(const float (&values)[4]) {
  const auto exchange = [](float low, float high, int step) {
    const bool keeps_high = (LaneIndex() & step) != 0;
    return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, step);
  };
  const float first = exchange(values[0], values[1], 1);
  return exchange(first, exchange(values[2], values[3], 1), 2);
}

// Room for a row's query, once it is rotated and rounded, and for its heads' weights.
struct alignas(16) RoundedQuery {
  std::byte bytes[kMaxIndexHeads * (2 * kIndexDim + sizeof(float))];
};

// Scores the rows that see more than top_k entries, reading keys from their pages.
void ScorePagedKeys(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                    RoundedQuery* queries, const Scores& scores);

// Fills args.selection. Reads the scores of only those rows that see more than top_k entries.
void SelectBestScores(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                      const Scores& scores);

// Does what args.candidate_use asks, before SelectBestScores.
void UseCandidates(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                   const Scores& scores);

}  // namespace hadal::gpu
