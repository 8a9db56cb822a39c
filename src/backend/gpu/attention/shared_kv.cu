// The portable shared-KV kernel, which is also the fastest for few rows.
//
// A block takes 16 heads of one token and a piece of its entries, 32 at a time. Warp w owns columns
// 64w to 64w + 63 of queries, entries and output, so entries go from global memory straight to the
// registers of the one warp that uses them. Only the scores cross warps: each tile has one barrier
// after the partial scores and one after the weights. Memory latency bounds small batches, and
// bandwidth large ones.
#include "backend/gpu/attention/own_entry.cuh"
#include "backend/gpu/attention/shared_kv.cuh"
#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/attention/splits.cuh"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

constexpr int kHeads = 16;
constexpr int kTileEntries = 32;
constexpr int kGroups = kTileEntries / 8;
constexpr int kSliceDim = 64;
constexpr int kWarps = kLatentDim / kSliceDim;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerSm = 2;
constexpr int kRowLanes = kThreads / kHeads;  // In the softmax; each has two entries.
static_assert(kTileEntries == kWarpSize && kTileEntries == 2 * kRowLanes);
static_assert(kWarps >= kMaxDecodeRows && kSliceDim == kRopeDim);

// A thread's share of 64 columns of one row. With t = lane % 4, run r is the eight columns from
// 32r + 8t. That is not the order of MmaBf16, but queries, entries and output all agree on it.
struct Slice {
  __device__ static int Column(int run) { return 32 * run + 8 * (LaneIndex() % 4); }
  __device__ static Slice Load(const Bf16* source) {
    return {*reinterpret_cast<const uint4*>(source + Column(0)),
            *reinterpret_cast<const uint4*>(source + Column(1))};
  }
  __device__ uint32_t pair(int i) const {
    const uint4& run = runs[i / 4];
    return i % 4 == 0 ? run.x : i % 4 == 1 ? run.y : i % 4 == 2 ? run.z : run.w;
  }

  uint4 runs[2];
};

struct Shared {
  float scores[kWarps][kHeads][kTileEntries + 8];  // Padded against bank conflicts.
  alignas(16) Bf16 weights[kHeads][kTileEntries + 8];
  float squares[kWarps][kHeads];
  float decays[kHeads];
  float normalizers[kHeads];
  // Prepared while the kernel ahead still runs.
  Turn turns[kMaxDecodeRows][kRopeDim / 2];  // Of the token, and of those before it.
  Bf16* destinations[kHeads];
  float* log_sums[kHeads];
};

__device__ bool HoldsRotaryTail() { return WarpIndex() == kWarps - 1; }

// Rotates the eight rotary columns from `column` in a thread's two rows.
__device__ void RotateRuns(uint4& upper, uint4& lower, int column, const Turn* turns) {
  const auto rotate = [&](uint32_t& a, uint32_t& b, int i) {
    const Turn turn = turns[column / 2 + i];
    a = RotateBf16(a, turn);
    b = RotateBf16(b, turn);
  };
  rotate(upper.x, lower.x, 0);
  rotate(upper.y, lower.y, 1);
  rotate(upper.z, lower.z, 2);
  rotate(upper.w, lower.w, 3);
}

__device__ void AddScores(float (&scores)[4], uint4 upper, uint4 lower, uint4 entry) {
  MmaBf16(scores, {upper.x, lower.x, upper.y, lower.y}, entry.x, entry.y);
  MmaBf16(scores, {upper.z, lower.z, upper.w, lower.w}, entry.z, entry.w);
}

// Heads lane / 4 and lane / 4 + 8 of the block. MLA's rotary product is spread over the warps too:
// warp w takes run w / kGroups of it for group w % kGroups.
template <bool kMla>
struct Queries {
  __device__ static int RopeColumn() { return Slice::Column(WarpIndex() / kGroups); }

  __device__ void Load(const SharedKvArgs& args, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = min(blockIdx.x * kHeads + LaneIndex() / 4 + 8 * half, args.heads - 1);
      slices[half] =
          Slice::Load(args.q.Row<Bf16>(row) + head * kLatentDim + WarpIndex() * kSliceDim);
      if constexpr (kMla) {
        rope[half] = *reinterpret_cast<const uint4*>(args.q_rope.Row<Bf16>(row) +
                                                     head * (kNopeDim + kRopeDim) + RopeColumn());
      }
    }
  }

  // V4's norm of each head is a factor on its scores, so only its sum of squares is needed.
  __device__ void Prepare(Shared& shared) {
    const Turn* turns = shared.turns[0];
    if constexpr (kMla) {
      RotateRuns(rope[0], rope[1], RopeColumn(), turns);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float2 pair = UnpackBf16(slices[half].pair(i));
          squares += pair.x * pair.x + pair.y * pair.y;
        }
        squares = WarpSum<4>(squares);
        if (LaneIndex() % 4 == 0) shared.squares[WarpIndex()][LaneIndex() / 4 + 8 * half] = squares;
      }
      if (HoldsRotaryTail()) {
        RotateRuns(slices[0].runs[0], slices[1].runs[0], Slice::Column(0), turns);
        RotateRuns(slices[0].runs[1], slices[1].runs[1], Slice::Column(1), turns);
      }
    }
  }

  Slice slices[2];
  uint4 rope[2];
};

// This warp's columns of 32 entries. A thread has entry lane / 4 of each group of eight.
template <typename Kind>
struct Tile {
  static constexpr bool kMla = Kind::kMla;
  static constexpr bool kPacked = Kind::kPacked;

  __device__ static bool IsQuantized() {
    return kPacked && (kMla || Kind::kMixed || !HoldsRotaryTail());
  }

  // The warps share the work.
  __device__ static void PrefetchEntry(const std::byte* entry) {
    constexpr int kStep = 64;
    const int own = WarpIndex() * kStep;
#pragma unroll
    for (int byte = 0; byte < Kind::kBytes; byte += kWarps * kStep) {
      if (byte + own < (Kind::IsFp4(entry) ? Kind::kPagedBytes : Kind::kBytes))
        Prefetch(entry + own + byte);
    }
  }

  // Starts the loads. Lane i brings the address of entry i.
  __device__ void Fetch(const std::byte* own) {
    const auto entry_of = [own](int group) {
      return ShuffleEntry(own, 8 * group + LaneIndex() / 4);
    };
    const int column = WarpIndex() * kSliceDim;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const std::byte* entry = entry_of(group);
      uint4(&runs)[2] = slices[group].runs;
      if constexpr (!kPacked) {
        slices[group] = Slice::Load(reinterpret_cast<const Bf16*>(entry) + column);
      } else if constexpr (Kind::kMixed) {
        const uint2 low = MixedRuns::Load(entry, column + Slice::Column(0));
        const uint2 high = MixedRuns::Load(entry, column + Slice::Column(1));
        runs[0] = {low.x, low.y, high.x, high.y};
        runs[1].x = MixedRuns::LoadScales(entry, column);
        runs[1].y = Kind::IsFp4(entry);
      } else if (IsQuantized()) {
        const uint2 low = *reinterpret_cast<const uint2*>(entry + column + Slice::Column(0));
        const uint2 high = *reinterpret_cast<const uint2*>(entry + column + Slice::Column(1));
        runs[0] = {low.x, low.y, high.x, high.y};
        runs[1].x = LoadScaleCode<kMla>(entry, column);
      } else {
        runs[0] = LoadHalves(entry + kEntryFp8Rope + 2 * Slice::Column(0));
        runs[1] = LoadHalves(entry + kEntryFp8Rope + 2 * Slice::Column(1));
      }
    }
    if constexpr (kMla) {
      const std::byte* tail =
          entry_of(WarpIndex() % kGroups) + (kPacked ? kLatentFp8Rope : 2 * kLatentDim);
      rope = *reinterpret_cast<const uint4*>(tail + 2 * Queries<kMla>::RopeColumn());
    }
  }

  __device__ void Dequantize() {
    if (!IsQuantized()) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Slice& slice = slices[group];  // A loop over the range puts V4.1's tile in local memory.
      const uint4 bytes = slice.runs[0];
      const uint32_t scales = slice.runs[1].x;
      if constexpr (Kind::kMixed) {
        const bool is_fp4 = slice.runs[1].y != 0;
        slice = {MixedRuns::Widen({bytes.x, bytes.y}, scales, is_fp4, Slice::Column(0)),
                 MixedRuns::Widen({bytes.z, bytes.w}, scales, is_fp4, Slice::Column(1))};
      } else {
        slice = {Dequantize8({bytes.x, bytes.y}, scales), Dequantize8({bytes.z, bytes.w}, scales)};
      }
    }
  }

  __device__ void Score(const Queries<kMla>& q, Shared& shared) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float scores[4] = {};
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        AddScores(scores, q.slices[0].runs[run], q.slices[1].runs[run], slices[group].runs[run]);
      }
      if constexpr (kMla) {
        if (group == WarpIndex() % kGroups) AddScores(scores, q.rope[0], q.rope[1], rope);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* row = shared.scores[WarpIndex()][LaneIndex() / 4 + 8 * half];
        reinterpret_cast<float2*>(row)[4 * group + LaneIndex() % 4] = {scores[2 * half],
                                                                       scores[2 * half + 1]};
      }
    }
  }

  // Block j of `out` has the columns of Slice::pair(j).
  __device__ void Accumulate(const Shared& shared, float (&out)[32]) const {
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      uint32_t weights[4];
      LoadMatrices(weights, &shared.weights[LaneIndex() % 16][8 * (group + LaneIndex() / 16)]);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        MmaBf16(ColumnBlock(out, j), weights, TransposeFragment(slices[group].pair(j)),
                TransposeFragment(slices[group + 1].pair(j)));
      }
    }
  }

  Slice slices[kGroups];
  uint4 rope;
};

// The running softmax of one head, shared by kRowLanes lanes.
struct HeadSoftmax {
  __device__ static int Head() { return threadIdx.x / kRowLanes; }
  __device__ static int Lane() { return threadIdx.x % kRowLanes; }

  // A sink is a score without a value.
  __device__ void StartWithSink(float sink) {
    peak = fmaxf(sink * kLog2E, kNoScore);
    sum = Lane() == 0 ? 1 : 0;
  }

  __device__ void Advance(Shared& shared, float scale, int visible) {
    float2 scores = {0, 0};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float2 part = reinterpret_cast<const float2*>(shared.scores[warp][Head()])[Lane()];
      scores = {scores.x + part.x, scores.y + part.y};
    }
    scores.x = 2 * Lane() < visible ? scores.x * scale : -kInfinity;
    scores.y = 2 * Lane() + 1 < visible ? scores.y * scale : -kInfinity;
    const float raised = fmaxf(peak, WarpMax<kRowLanes>(fmaxf(scores.x, scores.y)));
    const float decay = Exp2(peak - raised);
    const float2 weights = {Exp2(scores.x - raised), Exp2(scores.y - raised)};
    peak = raised;
    sum = sum * decay + weights.x + weights.y;
    reinterpret_cast<uint32_t*>(shared.weights[Head()])[Lane()] = PackBf16(weights.x, weights.y);
    if (Lane() == 0) shared.decays[Head()] = decay;
  }

  __device__ void Finish(Shared& shared) const {
    const float total = WarpSum<kRowLanes>(sum);
    if (Lane() != 0) return;
    shared.normalizers[Head()] = __fdividef(1, total);
    if (float* log_sum = shared.log_sums[Head()]) *log_sum = peak + __log2f(total);
  }

  float peak = kNoScore;
  float sum = 0;  // Of this lane's entries.
};

__device__ float QueryNormFactor(const Shared& shared, float eps) {
  float squares = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) squares += shared.squares[warp][HeadSoftmax::Head()];
  return rsqrtf(squares / kLatentDim + eps);
}

__device__ void UndoRotation(float (&out)[32], const Turn* turns) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const Turn turn = turns[Slice::Column(j / 4) / 2 + j % 4].Inverse();
    turn.Apply(out[4 * j], out[4 * j + 1]);
    turn.Apply(out[4 * j + 2], out[4 * j + 3]);
  }
}

__device__ void StoreOutput(const float (&out)[32], const Shared& shared) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = LaneIndex() / 4 + 8 * half;
    Bf16* destination = shared.destinations[head];
    if (destination == nullptr) continue;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = out[16 * run + i / 2 * 4 + 2 * half + i % 2] * shared.normalizers[head];
      }
      Store8(destination + WarpIndex() * kSliceDim + Slice::Column(run), values);
    }
  }
}

// With `sets_own_apart` there is one row, and a piece for its own entry.
template <typename Kind>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    SharedKvKernel(const __grid_constant__ SharedKvArgs args, const __grid_constant__ Splits splits,
                   bool sets_own_apart) {
  constexpr bool kMla = Kind::kMla;
  __shared__ Shared shared;
  __shared__ OwnEntryMemory own_memory;
  AdmitNextKernel();
  Piece piece(splits, Piece::OfBlock(),
              [&](int row) { return CeilDiv(EntryList<Kind>(args, row).size(), kTileEntries); });
  const int row = piece.unit();
  EntryList<Kind> list(args, row);
  const bool own_is_apart = sets_own_apart && list.EndsWithOwn();
  if (own_is_apart) list.DropLast();
  if (!piece.Claim(CeilDiv(list.size(), kTileEntries), own_is_apart ? 1 : 0)) return;
  if (piece.is_spare()) {
    constexpr int kWarpHeads = kHeads / kWarps;
    return AttendToOwnEntry<kWarpHeads>(args, splits, piece, list,
                                        blockIdx.x * kHeads + WarpIndex() * kWarpHeads, own_memory);
  }
  const int begin = piece.first_tile() * kTileEntries;
  const int end = piece.end_tile() * kTileEntries;
  const bool is_selected = list.IsSelected(begin + LaneIndex());
  const std::byte* entry = nullptr;
  if (!is_selected) {
    entry = list.Entry(args, begin + LaneIndex());
    Tile<Kind>::PrefetchEntry(entry);
  }
  // Every block that may read this step's entries writes them first, all with the same bytes.
  const bool block_stores =
      !args.fresh.kv.absent() && !own_is_apart && end + list.offset() >= list.size();
  const bool warp_stores = block_stores && WarpIndex() <= list.offset();
  FreshEntry<Kind> fresh;
  if (const int back = WarpIndex(); warp_stores) {
    fresh.Locate(args, row - back, list.slot(), list.position() - back, shared.turns[back]);
  } else if (back == 0) {
    shared.turns[0][LaneIndex()] = TurnOf(args.rope, list.position(), LaneIndex());
  }
  const int head = blockIdx.x * kHeads + HeadSoftmax::Head();
  if (HeadSoftmax::Lane() == 0) {
    shared.destinations[HeadSoftmax::Head()] = piece.Destination(splits, head);
    shared.log_sums[HeadSoftmax::Head()] = piece.LogSum(splits, head);
  }
  HeadSoftmax softmax;
  if (!kMla && begin == 0) softmax.StartWithSink(args.sinks[min(head, args.heads - 1)]);
  __syncthreads();

  // Entries of earlier steps are as old as the batch's arrays, so a first tile of those need not
  // wait. The fence drops what L1 may hold of them.
  const bool completes_entry =
      !kMla && !args.paged.absent() && (list.position() + 1) % args.paged.ratio == 0;
  const bool fetches_early =
      own_is_apart && (args.pages_are_settled || (!completes_entry && !list.IsSelected(begin)));
  Queries<kMla> q;
  if (fetches_early) {
    __threadfence();
  } else {
    AwaitInputs();
    q.Load(args, row);
  }
  if (is_selected) entry = list.Entry(args, begin + LaneIndex());
  if (warp_stores) fresh.Store(args);
  if (block_stores) __syncthreads();
  Tile<Kind> tile;
  tile.Fetch(entry);
  tile.Dequantize();
  if (fetches_early) {
    AwaitInputs();
    q.Load(args, row);
  }
  q.Prepare(shared);
  piece.Announce(splits);
  float scale = args.scale * kLog2E;
  float out[32] = {};
#pragma unroll 1
  for (int first = begin;; first += kTileEntries) {
    const bool is_last = first + kTileEntries == end;
    if (!is_last) {
      entry = list.Entry(args, first + kTileEntries + LaneIndex());
      tile.PrefetchEntry(entry);
    }
    tile.Score(q, shared);
    __syncthreads();
    if (!kMla && first == begin) scale *= QueryNormFactor(shared, args.q_eps);
    softmax.Advance(shared, scale, list.size() - first);
    if (is_last) softmax.Finish(shared);
    __syncthreads();
    if (first != begin) {
      ScaleRows(out, {shared.decays[LaneIndex() / 4], shared.decays[LaneIndex() / 4 + 8]});
    }
    tile.Accumulate(shared, out);
    if (is_last) break;
    tile.Fetch(entry);
    tile.Dequantize();
  }
  if (!kMla && HoldsRotaryTail()) UndoRotation(out, shared.turns[0]);
  StoreOutput(out, shared);
}

constexpr int kStoreWarps = 4;

// A warp takes a row. Rows that a later one of their sequence would overwrite in the ring are left.
template <typename Kind>
__global__ void __launch_bounds__(kStoreWarps* kWarpSize)
    StoreFreshKernel(const __grid_constant__ SharedKvArgs args) {
  __shared__ Turn turns[kStoreWarps][kWarpSize];
  AdmitNextKernel();
  const TokenRows& rows = args.rows;
  const int row = blockIdx.x * kStoreWarps + WarpIndex();
  if (row >= rows.count) return;
  const int later = row + args.recent.capacity;
  const bool is_overwritten = !Kind::kMla && args.staged == nullptr && later < rows.count &&
                              LoadBatchValue(rows.offsets + later) >= args.recent.capacity;
  FreshEntry<Kind> fresh;
  fresh.Locate(args, row, LoadBatchValue(rows.slots + row), LoadBatchValue(rows.positions + row),
               turns[WarpIndex()]);
  AwaitInputs();
  if (!is_overwritten) fresh.Store(args);
}

}  // namespace

void StoreFreshEntries(Stream& stream, const SharedKvArgs& args) {
  WithEntryKind(args, [&]<typename Kind>(Kind) {
    stream.Launch(StoreFreshKernel<Kind>,
                  {.grid = CeilDiv(args.rows.count, kStoreWarps), .block = kStoreWarps * kWarpSize},
                  args);
  });
}

void AttendSharedKv(Stream& stream, const SharedKvArgs& args) {
  if (args.rows.count == 0) return;
  const ChipKernels& chip = stream.chip();
  if (chip.attend_wide != nullptr && chip.prefers_wide_tiles(stream, args)) {
    if (!args.fresh.kv.absent()) StoreFreshEntries(stream, args);
    chip.attend_wide(stream, args);
    if (args.rounds_output) RoundHeads(stream, args.out);
    return;
  }
  Scratch scratch(stream);
  const int head_blocks = CeilDiv(args.heads, kHeads);
  // For one token, a second block on each SM costs more to merge than it saves.
  const int blocks_per_sm = args.rows.count == 1 ? 1 : kBlocksPerSm;
  const bool has_own_piece = args.rows.count == 1 && !args.fresh.kv.absent();
  const int max_tiles = CeilDiv(args.MaxEntries(), kTileEntries) + (has_own_piece ? 1 : 0);
  const Splits splits = PlanSplits(scratch, {.out = args.out,
                                             .heads = args.heads,
                                             .max_tiles = max_tiles,
                                             .blocks_per_piece = head_blocks,
                                             .resident_blocks = blocks_per_sm * stream.num_sms()});
  WithEntryKind(args, [&]<typename Kind>(Kind) {
    stream.Launch(
        SharedKvKernel<Kind>,
        {.grid = splits.Grid(head_blocks), .block = kThreads, .stage = OpStage::kAttention}, args,
        splits, has_own_piece && splits.even_pieces > 1);
  });
  MergeSplits(stream, splits, args.rounds_output);
}

}  // namespace hadal::gpu
