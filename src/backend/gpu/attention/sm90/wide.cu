// Shared-KV attention on tiles of 64 rows and 64 entries. The rows are a token's heads or, in
// dense MLA with fewer heads, those of neighbouring tokens.
//
// The 64 x 512 results take half of an SM's registers, so two warpgroups hold 256 columns each. The
// leader also computes the scores and the softmax, and hands the weights to the follower thread by
// thread. A third warpgroup gathers the entries (gather.cuh). Tensor cores bound the speed.
#include <algorithm>

#include "backend/gpu/attention/sm90/gather.cuh"
#include "backend/gpu/attention/sm90/kernels.h"
#include "backend/gpu/attention/splits.cuh"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kRows = kWarpgroupRows;
constexpr int kHalfDim = kLatentDim / kConsumers;
constexpr int kHalfPanels = kHalfDim / kPanelDim;
constexpr int kWeightSteps = kTileEntries / 16;

// Named barriers among the consumers.
constexpr int kQueriesReady = 1;
constexpr int kWeightsReady = 2;
constexpr int kWeightsTaken = 3;
constexpr int kNormalizersReady = 4;  // Also: the queries are no longer needed.

template <typename Kind>
struct Shared {
  Panel<kRows> q[kEntryPanels<Kind>];  // In the end, the results on their way out.
  EntryTile<Kind> stages[kStages];
  uint4 weights[kWeightSteps][kWarpgroupThreads];
  float2 decays[kRows / 2];
  float2 normalizers[kRows / 2];
  float scales[kRows];
  Pipeline pipeline;
};

struct BlockWork {
  // The token of a row of the block, in args.rows. Rows past the end repeat the last.
  __device__ int Token(const SharedKvArgs& args, int row) const {
    return min(first_token + (blockIdx.x * kRows + row) / args.heads, last_token);
  }
  __device__ static int Head(const SharedKvArgs& args, int row) {
    return (blockIdx.x * kRows + row) % args.heads;
  }
  __device__ int num_tiles() const { return piece.end_tile() - piece.first_tile(); }

  Piece piece;
  int first_token;
  int last_token;
  int last_position;
  int num_entries;  // Of the last token.
};

__device__ int ConsumerThread() { return threadIdx.x % kWarpgroupThreads; }

__device__ float SumOfSquares(uint4 run) {
  float values[8];
  Unpack8(run, values);
  float sum = 0;
#pragma unroll
  for (const float value : values) sum += value * value;
  return sum;
}

// Each consumer warp brings in eight heads of one token. V4's norm of a head is left as a factor on
// its scores.
template <typename Kind>
__device__ void LoadQueries(Shared<Kind>& shared, const SharedKvArgs& args, const BlockWork& work) {
  constexpr int kWarpRows = 8;
  constexpr int kTailPanel = kEntryPanels<Kind> - 1;
  const int first_row = (WarpIndex() - kWarpgroupWarps) * kWarpRows;
  const int token = work.Token(args, first_row);
  const int first_head = work.Head(args, first_row);
  uint4 runs[kWarpRows][2];
  uint32_t tails[kWarpRows];
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const Bf16* q = args.q.Row<Bf16>(token) + (first_head + i) * kLatentDim;
    const Bf16* tail = Kind::kMla
                           ? args.q_rope.Row<Bf16>(token) + (first_head + i) * (kNopeDim + kRopeDim)
                           : q + kLatentDim - kRopeDim;
    runs[i][0] = reinterpret_cast<const uint4*>(q)[LaneIndex()];
    runs[i][1] = reinterpret_cast<const uint4*>(q)[LaneIndex() + kWarpSize];
    tails[i] = reinterpret_cast<const uint32_t*>(tail)[LaneIndex()];
  }
  const Turn turn = TurnOf(args.rope, work.last_position - work.last_token + token, LaneIndex());
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const int row = first_row + i;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int panel = half * kHalfPanels + LaneIndex() / 8;
      if (panel < kTailPanel) shared.q[panel].Run(row, LaneIndex() % 8) = runs[i][half];
    }
    shared.q[kTailPanel].Pair(row, LaneIndex()) = RotateBf16(tails[i], turn);
    float scale = args.scale * kLog2E;
    if constexpr (!Kind::kMla) {
      const float squares = WarpSum(SumOfSquares(runs[i][0]) + SumOfSquares(runs[i][1]));
      scale *= rsqrtf(squares / kLatentDim + args.q_eps);
    }
    if (LaneIndex() == 0) shared.scales[row] = scale;
  }
  FenceAsyncProxy();
  SyncNamed(kQueriesReady, kConsumerThreads);
}

template <typename Kind>
__device__ void AddValues(float (&out)[kHalfDim / 2], uint32_t (&weights)[kWeightSteps][4],
                          const float (&decay)[2], Shared<Kind>& shared, int tile, int half) {
  DecayRows(out, decay);
  StartValues(out, weights, shared.stages[tile % kStages] + half * kHalfPanels);
  AwaitWgmma<0>();
  PinRegisters(out);
  shared.pipeline.Release(tile);
}

template <typename Kind>
__device__ void StoreHalf(const float (&out)[kHalfDim / 2], Shared<Kind>& shared,
                          const Splits& splits, const BlockWork& work, int half) {
  StoreRows(out, shared.q + half * kHalfPanels, FirstWarpRow(), [&](int row) {
    Bf16* destination = work.piece.Destination(splits, blockIdx.x * kRows + row);
    return destination == nullptr ? nullptr : destination + half * kHalfDim;
  });
}

template <typename Kind>
__device__ void Lead(Shared<Kind>& shared, const SharedKvArgs& args, const Splits& splits,
                     const BlockWork& work) {
  const int row = FirstWarpRow() + LaneIndex() / 4;
  const float scale[2] = {shared.scales[row], shared.scales[row + 8]};
  // A warp's rows are of one token.
  int visible = work.num_entries - (work.last_token - work.Token(args, row)) -
                work.piece.first_tile() * kTileEntries;
  RunningSoftmax softmax;
  if (!Kind::kMla && work.piece.first_tile() == 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.peak[half] = fmaxf(args.sinks[work.Head(args, row + 8 * half)] * kLog2E, kNoScore);
      softmax.sum[half] = LaneIndex() % 4 == 0 ? 1 : 0;
    }
  }

  float out[kHalfDim / 2] = {};
  for (int tile = 0; tile < work.num_tiles(); ++tile, visible -= kTileEntries) {
    float scores[kTileEntries / 2];
    shared.pipeline.Await(tile);
    if (!Kind::kPacked) FenceAsyncProxy();  // The copies could not.
    StartScores(scores, shared.q, 0, shared.stages[tile % kStages]);
    if (tile > 0) SyncNamed(kWeightsTaken, kConsumerThreads);
    AwaitWgmma<0>();
    PinRegisters(scores);
    if (visible < kTileEntries) MaskScores(scores, visible, visible);
    float decay[2];
    softmax.Advance(scores, scale, decay);
    uint32_t weights[kWeightSteps][4];
    PackOperands(scores, weights);
#pragma unroll
    for (int i = 0; i < kWeightSteps; ++i) {
      shared.weights[i][ConsumerThread()] = {weights[i][0], weights[i][1], weights[i][2],
                                             weights[i][3]};
    }
    if (LaneIndex() % 4 == 0) shared.decays[ConsumerThread() / 4] = {decay[0], decay[1]};
    ArriveNamed(kWeightsReady, kConsumerThreads);
    AddValues(out, weights, decay, shared, tile, 0);
  }

  float normalizer[2];
  float log_sum[2];
  softmax.Finish(normalizer, log_sum);
  if (LaneIndex() % 4 == 0) {
    shared.normalizers[ConsumerThread() / 4] = {normalizer[0], normalizer[1]};
    work.piece.StoreLogSum(splits, blockIdx.x * kRows + row, log_sum[0]);
    work.piece.StoreLogSum(splits, blockIdx.x * kRows + row + 8, log_sum[1]);
  }
  SyncNamed(kNormalizersReady, kConsumerThreads);
  ScaleRows(out, normalizer);
  StoreHalf(out, shared, splits, work, 0);
}

template <typename Kind>
__device__ void Follow(Shared<Kind>& shared, const SharedKvArgs& args, const Splits& splits,
                       const BlockWork& work) {
  const Turn own_turn = Kind::kMla ? Turn{} : TurnOf(args.rope, work.last_position, LaneIndex());
  float out[kHalfDim / 2] = {};
  for (int tile = 0; tile < work.num_tiles(); ++tile) {
    SyncNamed(kWeightsReady, kConsumerThreads);  // The leader has also seen the tile arrive.
    uint32_t weights[kWeightSteps][4];
#pragma unroll
    for (int i = 0; i < kWeightSteps; ++i) {
      reinterpret_cast<uint4&>(weights[i]) = shared.weights[i][ConsumerThread()];
    }
    const float2 decay = shared.decays[ConsumerThread() / 4];
    if (tile + 1 < work.num_tiles()) ArriveNamed(kWeightsTaken, kConsumerThreads);
    AddValues(out, weights, {decay.x, decay.y}, shared, tile, 1);
  }

  if constexpr (!Kind::kMla) {
#pragma unroll
    for (int j = 0; j < kRopeDim / 8; ++j) {
      const Turn turn = ShuffleTurn(own_turn, 4 * j + LaneIndex() % 4).Inverse();
      float(&block)[4] = ColumnBlock(out, (kHalfDim - kRopeDim) / 8 + j);
      turn.Apply(block[0], block[1]);
      turn.Apply(block[2], block[3]);
    }
  }
  SyncNamed(kNormalizersReady, kConsumerThreads);
  const float2 normalizer = shared.normalizers[ConsumerThread() / 4];
  ScaleRows(out, {normalizer.x, normalizer.y});
  StoreHalf(out, shared, splits, work, 1);
}

// Nothing overlaps the start of a block, so one that is about to end asks L2 for what a block of
// the next round reads first. There a unit is one token.
template <typename Kind>
__device__ void PrefetchLaterBlock(const SharedKvArgs& args, int token) {
  if (token >= args.rows.count) return;
  const int head = blockIdx.x * kRows + threadIdx.x;
  if (threadIdx.x < kRows && head < args.heads) {
    PrefetchBulk(args.q.Row<Bf16>(token) + head * kLatentDim, kLatentDim * sizeof(Bf16));
    if (Kind::kMla) Prefetch(args.q_rope.Row<Bf16>(token) + head * (kNopeDim + kRopeDim));
  }
  if (const int index = (threadIdx.x - kRows) * 16; index >= 0 && index < args.selection.cols) {
    Prefetch(args.selection.Row<int32_t>(token) + index);
  }
}

// The grid is a unit's tiles of rows, and pieces.
template <typename Kind>
__global__ void __launch_bounds__(kThreads, 1)
    WideKernel(const __grid_constant__ SharedKvArgs args, const __grid_constant__ Splits splits,
               int lookahead) {
  extern __shared__ Panel<kRows> memory[];
  auto& shared = reinterpret_cast<Shared<Kind>&>(memory);
  if (threadIdx.x == 0) shared.pipeline.Init(kWarpgroupThreads);
  __syncthreads();
  AdmitNextKernel();
  const auto last_token = [&](int unit) {
    return min((unit + 1) * splits.unit_tokens, args.rows.count) - 1;
  };
  Piece piece(splits, [&](int unit) {
    return CeilDiv(EntryList<Kind>(args, last_token(unit)).size(), kTileEntries);
  });
  const EntryList<Kind> list(args, last_token(piece.unit()));
  if (!piece.Claim(CeilDiv(list.size(), kTileEntries))) return;
  if (const int index = piece.first_tile() * kTileEntries + threadIdx.x;
      threadIdx.x < kStages * kTileEntries && index < piece.end_tile() * kTileEntries &&
      !list.IsSelected(index)) {
    PrefetchEntry<Kind>(list.Entry(args, index));
  }
  AwaitInputs();
  piece.Announce(splits);
  const BlockWork work = {.piece = piece,
                          .first_token = piece.unit() * splits.unit_tokens,
                          .last_token = last_token(piece.unit()),
                          .last_position = list.position(),
                          .num_entries = list.size()};
  if (const int warpgroup = WarpgroupIndex(); warpgroup == 0) {
    ShrinkRegisters<128>();
    GatherTiles(args, list, piece.first_tile(), work.num_tiles(), shared.stages, shared.pipeline);
    if (lookahead > 0) PrefetchLaterBlock<Kind>(args, piece.unit() + lookahead);
  } else if (warpgroup == 1) {
    GrowRegisters<200>();
    LoadQueries(shared, args, work);
    Lead(shared, args, splits, work);
  } else {
    GrowRegisters<176>();
    LoadQueries(shared, args, work);
    Follow(shared, args, splits, work);
  }
}

// Only in dense MLA is a token's list the start of the next token's.
int UnitTokens(const SharedKvArgs& args) {
  if (!args.is_mla() || !args.selection.absent() || args.heads >= kRows) return 1;
  const bool one_sequence = args.rows_per_sequence >= args.rows.count;
  return one_sequence ? std::min(args.rows.count, kRows / args.heads) : args.rows_per_sequence;
}

}  // namespace

bool PrefersWideTiles(const Stream& stream, const SharedKvArgs& args) {
  // Below this many products of a row and an entry for each SM, starting sooner counts for more.
  constexpr int64_t kMinPairsPerSm = 2048;
  if (args.heads % 16 != 0 || UnitTokens(args) * args.heads < kRows / 2) return false;
  return int64_t{args.rows.count} * args.heads * args.MaxEntries() >
         kMinPairsPerSm * stream.num_sms();
}

void AttendWide(Stream& stream, const SharedKvArgs& args) {
  Scratch scratch(stream);
  const int unit_tokens = UnitTokens(args);
  const int row_tiles = CeilDiv(unit_tokens * args.heads, kRows);
  const Splits splits = PlanSplits(scratch, {.out = args.out,
                                             .heads = args.heads,
                                             .unit_tokens = unit_tokens,
                                             .max_tiles = CeilDiv(args.MaxEntries(), kTileEntries),
                                             .blocks_per_piece = row_tiles,
                                             .resident_blocks = stream.num_sms()});
  const bool whole_tokens = unit_tokens == 1 && splits.even_pieces == 1;
  const int lookahead = whole_tokens ? stream.num_sms() / row_tiles : 0;
  WithEntryKind(args, [&]<typename Kind>(Kind) {
    stream.Launch(WideKernel<Kind>,
                  {.grid = splits.Grid(row_tiles),
                   .block = kThreads,
                   .shared_bytes = sizeof(Shared<Kind>),
                   .stage = OpStage::kAttention},
                  args, splits, lookahead);
  });
  MergeSplits(stream, splits);
}

}  // namespace hadal::gpu::sm90
