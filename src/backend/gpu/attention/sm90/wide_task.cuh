// A task of wide.cu's kernel, its block's shared memory, and the way of its queries there.
#pragma once

#include "backend/gpu/attention/sm90/gather.cuh"
#include "backend/gpu/attention/splits.cuh"

namespace hadal::gpu::sm90::wide {

inline constexpr int kRows = kWarpgroupRows;
inline constexpr int kWeightSteps = kTileEntries / 16;
inline constexpr int kMaxDealtUnits = 640;

struct Task {
  // The token of a row, in args.rows. Rows past the end repeat the last.
  __device__ int Token(const SharedKvArgs& args, int row) const {
    return min(first_token + (first_row + row) / args.heads, last_token);
  }
  __device__ int Head(const SharedKvArgs& args, int row) const {
    return (first_row + row) % args.heads;
  }

  Piece piece;
  int first_row;  // In the unit.
  int first_token;
  int last_token;
  int last_position;
  int num_entries;  // Of the last token.
  int num_tiles;    // 0 after the block's last task.
};

template <typename Kind>
struct Shared {
  Panel<kRows> q[kEntryPanels<Kind>];
  EntryTile<Kind> stages[kStages];  // A task's last also carries its results on their way out.
  uint4 weights[kWeightSteps][kWarpgroupThreads];
  float2 decays[kRows / 2];
  float2 normalizers[2][kRows / 2];  // These pairs are for even and odd rounds.
  Task tasks[2];
  int tickets[2];
  float scales[kRows];  // V4: of each row's scores.
  uint16_t unit_tiles[kMaxDealtUnits];
  Pipeline halves[kConsumers];
  Barrier task_ready;  // With its queries, except in round 0.
  Barrier queries_free;
};

__device__ inline float SumOfSquares(uint4 run) {
  float values[8];
  Unpack8(run, values);
  float sum = 0;
#pragma unroll
  for (const float value : values) sum += value * value;
  return sum;
}

// A warp starts copying kCount heads of one token, as one group of copies. A prompt's queries and
// results would push its entries out of L2, so they are marked to leave first.
template <int kCount, typename Kind>
__device__ void StartQueries(Shared<Kind>& shared, const SharedKvArgs& args, const Task& task,
                             int first_row) {
  const int token = task.Token(args, first_row);
  const int first_head = task.Head(args, first_row);
  const auto* heads =
      reinterpret_cast<const uint4*>(args.q.Row<Bf16>(token) + first_head * kLatentDim);
  const uint64_t policy = CachePolicy(!Kind::kPacked);
  unsigned lane = LaneIndex();
  asm volatile("" : "+r"(lane));  // Or the addresses would take registers from task to task.
  const int panel = lane / 8;
  const int run = lane % 8;
#pragma unroll 4
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      CopyAsync16With(policy, &shared.q[half * kHalfPanels + panel].Run(first_row + i, run),
                      heads + (2 * i + half) * kWarpSize + lane);
    }
  }
  if constexpr (Kind::kMla) {
#pragma unroll
    for (int i = lane / 8, pass = 0; pass < kCount / 4; ++pass, i += 4) {
      CopyAsync16(
          &shared.q[kEntryPanels<Kind> - 1].Run(first_row + i, run),
          args.q_rope.Row<Bf16>(token) + (first_head + i) * (kNopeDim + kRopeDim) + 8 * run);
    }
  }
  CommitCopies();
}

// Waits for them, but not for the kLater groups since, and rotates them.
template <int kCount, int kLater, typename Kind>
__device__ void FinishQueries(Shared<Kind>& shared, const SharedKvArgs& args, const Task& task,
                              int first_row) {
  const int position = task.last_position - task.last_token + task.Token(args, first_row);
  const Turn turn = TurnOf(args.rope, position, LaneIndex());
  AwaitCopies<kLater>();
  __syncwarp();
  auto& rotary = shared.q[kEntryPanels<Kind> - 1];
#pragma unroll 1
  for (int row = first_row; row < first_row + kCount; row += 8) {
    const auto pair = [&](int i) -> uint32_t& {
      return reinterpret_cast<uint32_t*>(rotary.runs[row + i])[LaneIndex() ^ 4 * i];
    };
    uint32_t pairs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = pair(i);
#pragma unroll
    for (int i = 0; i < 8; ++i) pair(i) = RotateBf16(pairs[i], turn);
  }
  FenceAsyncProxy();
}

// V4's norm of a head is left as a factor on its scores. Two lanes take half of a row each.
template <typename Kind>
__device__ void FindScales(Shared<Kind>& shared, const SharedKvArgs& args) {
  const int row = FirstWarpRow() + LaneIndex() % 16;
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < kHalfPanels; ++i) {
    const int panel = LaneIndex() / 16 * kHalfPanels + i;
    float squares = 0;
#pragma unroll
    for (int run = 0; run < 8; ++run) squares += SumOfSquares(shared.q[panel].Run(row, run));
    const bool rotated = panel == kEntryPanels<Kind> - 1;
    sum += __fdividef(squares, rotated ? args.rope.magnitude * args.rope.magnitude : 1);
  }
  sum += __shfl_xor_sync(kAllLanes, sum, 16);
  if (LaneIndex() < 16)
    shared.scales[row] = args.scale * kLog2E * rsqrtf(sum / kLatentDim + args.q_eps);
}

}  // namespace hadal::gpu::sm90::wide
