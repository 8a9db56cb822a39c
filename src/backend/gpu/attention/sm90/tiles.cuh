// Tiles in shared memory, and the two products of attention on them.
#pragma once

#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/core/sm90_copies.cuh"

namespace hadal::gpu::sm90 {

inline constexpr int kPanelDim = 64;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpSize;

// A block is one warpgroup that fills the stages, and those that compute.
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
inline constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;
inline constexpr int kStages = 2;

// 64 BF16 columns of a tile, in the layout of SwizzledOperand.
template <int kRows>
struct alignas(1024) Panel {
  // Columns 8 * run to 8 * run + 7.
  __device__ uint4& Run(int row, int run) { return runs[row][run ^ (row % 8)]; }
  __device__ uint32_t& Pair(int row, int pair) {
    return reinterpret_cast<uint32_t*>(&Run(row, pair / 4))[pair % 4];
  }

  uint4 runs[kRows][8];
};

// The first of the 16 rows that this warp has of its warpgroup's 64.
__device__ inline int FirstWarpRow() { return 16 * (WarpIndex() % kWarpgroupWarps); }

// Hands the stages of one operand from the producer to the consumers and back.
class Pipeline {
 public:
  __device__ void Init(int producer_arrivals, int consumers = kConsumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].Init(producer_arrivals);
      empty_[stage].Init(consumers * kWarpgroupWarps);
    }
  }

  // Waits until the tile's stage is free, and returns the barrier to arrive at when it is full.
  __device__ Barrier& BeginFill(uint32_t tile) {
    empty_[tile % kStages].Wait((tile / kStages + 1) % 2);
    return full_[tile % kStages];
  }
  __device__ void Await(uint32_t tile) { full_[tile % kStages].Wait(tile / kStages % 2); }
  __device__ void Release(uint32_t tile) {
    if (LaneIndex() == 0) empty_[tile % kStages].Arrive();
  }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// Starts scores = q * keys^T for the 64 queries from `first_row` on.
template <int kPanels, int kRows, int kKeys>
__device__ inline void StartScores(float (&scores)[kKeys / 2], const Panel<kRows> (&q)[kPanels],
                                   int first_row, const Panel<kKeys> (&keys)[kPanels]) {
  const uint64_t a = SwizzledOperand(q[0].runs[first_row]);
  const uint64_t b = SwizzledOperand(keys);
  BeginWgmma();
#pragma unroll
  for (int step = 0; step < 4 * kPanels; ++step) {
    const int run = step % 4 * 2;  // Descriptors count in runs.
    WgmmaBf16(scores, a + (step / 4 * kRows * 8 + run), b + (step / 4 * kKeys * 8 + run), step > 0);
  }
  CommitWgmma();
}

// Starts out += weights * values, over as many panels as `out` is wide.
template <int kCount, int kKeys>
__device__ inline void StartValues(float (&out)[kCount], uint32_t (&weights)[kKeys / 16][4],
                                   const Panel<kKeys>* values) {
  const uint64_t b = SwizzledOperand(values, sizeof(Panel<kKeys>));
  PinRegisters(out);
#pragma unroll
  for (int i = 0; i < kKeys / 4; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
  BeginWgmma();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    WgmmaBf16<1>(out, weights[step], b + step * 16 * 8, true);
  }
  CommitWgmma();
}

// Writes a warp's 16 rows to `destination(row)`, unless that is null, in whole cache lines. They
// pass through the rows from `first_row` on of `staging`. kStreams: they leave L2 first.
template <bool kStreams = false, int kCount, int kRows, typename Destination>
__device__ inline void StoreRows(const float (&out)[kCount], Panel<kRows>* staging, int first_row,
                                 Destination destination) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    staging[i / 32].Pair(first_row + LaneIndex() / 4 + 8 * RowHalf(i),
                         i / 4 % 8 * 4 + LaneIndex() % 4) = PackBf16(out[i], out[i + 1]);
  }
  __syncwarp();
#pragma unroll
  for (int base = 0; base < 16; base += kWarpSize / 8) {
    const int row = first_row + base + LaneIndex() / 8;
    auto* runs = reinterpret_cast<uint4*>(destination(row));
    if (runs == nullptr) continue;
#pragma unroll
    for (int panel = 0; panel < kCount / 32; ++panel) {
      const uint4 run = staging[panel].Run(row, LaneIndex() % 8);
      if constexpr (kStreams) {
        __stcs(runs + 8 * panel + LaneIndex() % 8, run);
      } else {
        runs[8 * panel + LaneIndex() % 8] = run;
      }
    }
  }
}

}  // namespace hadal::gpu::sm90
