// The piece of a lone token's attention that has only the token's own entry.
//
// Making that entry takes about as long as attending to a tile. With it set apart, the other pieces
// need nothing of this step but the queries. The softmax of one entry is the entry itself.
#pragma once

#include "backend/gpu/attention/shared_kv.cuh"
#include "backend/gpu/attention/splits.cuh"

namespace hadal::gpu {

struct OwnEntryMemory {
  alignas(16) std::byte entry[kLatentEntryDim * sizeof(Bf16)];
  Turn turns[kWarpSize];
};

// The whole block calls this, before AwaitInputs(). Each warp takes kWarpHeads from `first_head`
// on.
template <int kWarpHeads, typename Kind>
__device__ inline void AttendToOwnEntry(const SharedKvArgs& args, const Splits& splits,
                                        const Piece& piece, const EntryList<Kind>& list,
                                        int first_head, OwnEntryMemory& memory) {
  const int row = piece.unit();
  FreshEntry<Kind> fresh;
  if (WarpIndex() == 0) fresh.Locate(args, row, list.slot(), list.position(), memory.turns);
  __syncthreads();
  AwaitInputs();
  WarpVector queries[kWarpHeads];
  uint32_t query_tails[kWarpHeads] = {};
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const int head = min(first_head + i, args.heads - 1);
    queries[i] = WarpVector::Load(args.q.Row<Bf16>(row) + head * kLatentDim);
    if constexpr (Kind::kMla) {
      const Bf16* tail = args.q_rope.Row<Bf16>(row) + head * (kNopeDim + kRopeDim);
      query_tails[i] = reinterpret_cast<const uint32_t*>(tail)[LaneIndex()];
    }
  }
  if (WarpIndex() == 0) fresh.Store(args, memory.entry);
  __syncthreads();

  // Turning the entry back stands for rotating the queries, and in V4 the output too.
  const Turn back = memory.turns[LaneIndex()].Inverse();
  WarpVector entry;
#pragma unroll
  for (int run = 0; run < WarpVector::kRuns; ++run) {
    Unpack8(LoadEntryRun<Kind>(memory.entry, WarpVector::Column(run)), entry.values[run]);
  }
  float2 tail = {};
  if constexpr (Kind::kMla) {
    const std::byte* pairs = memory.entry + Kind::kBytes - kRopeDim * sizeof(Bf16);
    tail = UnpackBf16(reinterpret_cast<const uint32_t*>(pairs)[LaneIndex()]);
    back.Apply(tail.x, tail.y);
  } else {
    entry.RotateTail(back);
  }
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const float2 query_tail = UnpackBf16(query_tails[i]);
    float dot = query_tail.x * tail.x + query_tail.y * tail.y;
    float squares = 0;
#pragma unroll
    for (int j = 0; j < 8 * WarpVector::kRuns; ++j) {
      const float value = queries[i].values[j / 8][j % 8];
      dot += value * entry.values[j / 8][j % 8];
      squares += value * value;
    }
    float score = WarpSum(dot) * (args.scale * kLog2E);
    if constexpr (!Kind::kMla) score *= rsqrtf(WarpSum(squares) / kLatentDim + args.q_eps);
    if (first_head + i >= args.heads) continue;
    const int64_t place = piece.Place(splits, first_head + i);
    entry.Store(splits.partials + place * kLatentDim);
    if (LaneIndex() == 0) splits.log_sums[place] = score;
  }
  if (blockIdx.x > 0 || WarpIndex() > 0) return;
  for (int i = LaneIndex(); i < Kind::kBytes / 8; i += kWarpSize) {
    reinterpret_cast<uint2*>(fresh.entry())[i] = reinterpret_cast<const uint2*>(memory.entry)[i];
  }
}

}  // namespace hadal::gpu
