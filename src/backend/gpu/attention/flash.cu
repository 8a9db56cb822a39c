// The portable flash attention kernel.
//
// The rows of a sequence are its tokens times the query heads of one KV head. A block takes 64 of
// them, 16 to a warp, and passes over the keys in tiles that are copied one tile ahead.
// Tensor cores bound a prefill, and memory a decode step.
#include "backend/gpu/attention/flash.h"
#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/attention/splits.cuh"
#include "backend/gpu/core/batch_rows.cuh"

namespace hadal::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = 16 * kWarps;
constexpr int kTileKeys = kMaxSharedBytes > 64 << 10 ? 64 : 32;
constexpr int kBlocksPerSm = 2;
static_assert(kPageTokens % kTileKeys == 0);

// Heads narrower than kDim are filled up with zeros. Rows are padded against bank conflicts.
template <int kDim, int kTail>
struct alignas(16) Stage {
  Bf16 keys[kTileKeys][kDim + kTail + 8];
  Bf16 values[kTileKeys][kDim + 8];
};

struct BlockWork {
  Segment sequence;
  int first_key;  // If the keys are not paged.
  int kv_head;
  int first_row;
  int first_tile;
  int end_tile;
};

template <int kDim, int kStride>
__device__ void CopyTile(Bf16* shared, const Bf16* source, int64_t row_stride, int rows, int dim) {
  const int column = threadIdx.x % (kDim / 8) * 8;
#pragma unroll
  for (int base = 0; base < kTileKeys; base += kThreads / (kDim / 8)) {
    const int row = base + threadIdx.x / (kDim / 8);
    const bool valid = row < rows && column < dim;
    CopyAsync16(shared + row * kStride + column,
                valid ? source + row * row_stride + column : source, valid);
  }
}

template <int kDim, int kTail>
__device__ void CopyStage(Stage<kDim, kTail>& stage, const FlashArgs& args, const BlockWork& work,
                          int tile) {
  const int key = tile * kTileKeys;
  const int rows = work.sequence.first_position + work.sequence.num_tokens - key;
  int64_t row = work.first_key + key;
  if (!args.page_table.absent()) {
    const int64_t page = args.page_table.Row<int32_t>(work.sequence.slot)[key / kPageTokens];
    row = page * kPageTokens + key % kPageTokens;
  }
  constexpr int kKeyStride = kDim + kTail + 8;
  CopyTile<kDim, kKeyStride>(stage.keys[0], args.keys.At(row, work.kv_head), args.keys.row_stride,
                             rows, args.head_dim);
  if constexpr (kTail > 0) {
    CopyTile<kTail, kKeyStride>(stage.keys[0] + kDim, args.key_tail.At(row, work.kv_head),
                                args.key_tail.row_stride, rows, kTail);
  }
  CopyTile<kDim, kDim + 8>(stage.values[0], args.values.At(row, work.kv_head),
                           args.values.row_stride, rows, args.head_dim);
  CommitCopies();
}

// One of a thread's two rows. Rows past the end repeat the last token.
struct QueryRow {
  __device__ QueryRow(const FlashArgs& args, const BlockWork& work, int half) {
    const int row = work.first_row + 16 * WarpIndex() + LaneIndex() / 4 + 8 * half;
    exists = row / args.group < work.sequence.num_tokens;
    token = exists ? row / args.group : work.sequence.num_tokens - 1;
    head = work.kv_head * args.group + row % args.group;
  }

  int token;
  int head;
  bool exists;
};

template <int kDim, int kTail>
__device__ void LoadQueries(uint32_t (&q)[(kDim + kTail) / 16][4], const FlashArgs& args,
                            const BlockWork& work) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const QueryRow row(args, work, half);
    const int token = work.sequence.first_row + row.token;
#pragma unroll
    for (int column = 0; column < kDim + kTail; column += 8) {
      const Bf16* source = column < kDim ? args.q.At(token, row.head) + column
                                         : args.q_tail.At(token, row.head) + column - kDim;
      q[column / 16][column / 8 % 2 * 2 + half] =
          column < args.head_dim || column >= kDim
              ? reinterpret_cast<const uint32_t*>(source)[LaneIndex() % 4]
              : 0;
    }
  }
}

template <int kDim, int kTail>
__device__ void Score(float (&scores)[kTileKeys / 2], const uint32_t (&q)[(kDim + kTail) / 16][4],
                      const Stage<kDim, kTail>& stage) {
#pragma unroll
  for (int step = 0; step < (kDim + kTail) / 16; step += 2) {
#pragma unroll
    for (int j = 0; j < kTileKeys / 8; ++j) {
      uint32_t keys[4];
      LoadMatrices(keys, &stage.keys[8 * j + LaneIndex() % 8][16 * step + LaneIndex() / 8 * 8]);
      MmaBf16(ColumnBlock(scores, j), q[step], keys[0], keys[1]);
      MmaBf16(ColumnBlock(scores, j), q[step + 1], keys[2], keys[3]);
    }
  }
}

template <int kDim, int kTail>
__device__ void Accumulate(float (&out)[kDim / 2], const float (&scores)[kTileKeys / 2],
                           const Stage<kDim, kTail>& stage) {
  uint32_t weights[kTileKeys / 16][4];
  PackOperands(scores, weights);
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
#pragma unroll
    for (int j = 0; j < kDim / 8; j += 2) {
      uint32_t values[4];
      LoadMatricesTransposed(
          values, &stage.values[16 * step + LaneIndex() % 16][8 * (j + LaneIndex() / 16)]);
      MmaBf16(ColumnBlock(out, j), weights[step], values[0], values[1]);
      MmaBf16(ColumnBlock(out, j + 1), weights[step], values[2], values[3]);
    }
  }
}

// `destination(row, log_sum)` says where the result of a QueryRow goes.
template <int kDim, int kTail, bool kCausal = true, typename Destination>
__device__ void Attend(const FlashArgs& args, const BlockWork& work, Destination destination) {
  auto* stages = DynamicShared<Stage<kDim, kTail>>();
  CopyStage(stages[work.first_tile % 2], args, work, work.first_tile);
  uint32_t q[(kDim + kTail) / 16][4];
  LoadQueries<kDim, kTail>(q, args, work);
  const QueryRow rows[2] = {{args, work, 0}, {args, work, 1}};
  const bool warp_has_rows = __any_sync(kAllLanes, rows[0].exists);

  RunningSoftmax softmax;
  float out[kDim / 2] = {};
  for (int tile = work.first_tile; tile < work.end_tile; ++tile) {
    AwaitCopies<0>();
    __syncthreads();  // This tile has arrived, and the other stage is free.
    if (tile + 1 < work.end_tile) CopyStage(stages[(tile + 1) % 2], args, work, tile + 1);
    if (!warp_has_rows) continue;
    float scores[kTileKeys / 2] = {};
    Score(scores, q, stages[tile % 2]);
    if constexpr (kCausal) {
      const int visible = work.sequence.first_position + 1 - tile * kTileKeys;  // To token 0.
      if (visible + rows[0].token < kTileKeys) {
        MaskScores(scores, visible + rows[0].token, visible + rows[1].token);
      }
    } else if (const int left = work.sequence.num_tokens - tile * kTileKeys; left < kTileKeys) {
      MaskScores(scores, left, left);
    }
    float decay[2];
    softmax.Advance(scores, {args.scale * kLog2E, args.scale * kLog2E}, decay,
                    [&] { ScaleRows(out, decay); });
    Accumulate(out, scores, stages[tile % 2]);
  }

  float normalizer[2];
  float log_sum[2];
  softmax.Finish(normalizer, log_sum);
  ScaleRows(out, normalizer);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!rows[half].exists) continue;
    auto* pairs = reinterpret_cast<uint32_t*>(destination(rows[half], log_sum[half]));
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      if (8 * j >= args.head_dim) break;
      pairs[4 * j + LaneIndex() % 4] = PackBf16(out[4 * j + 2 * half], out[4 * j + 2 * half + 1]);
    }
  }
}

// The grid is KV heads, row tiles from the last and longest on, and segments.
template <int kDim, int kTail>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    FlashPrefillKernel(const __grid_constant__ FlashArgs args,
                       const __grid_constant__ SegmentTable table) {
  BeginKernel();
  const Segment segment = table.segments[blockIdx.z];
  const int first_row = (gridDim.y - 1 - blockIdx.y) * kRows;
  if (first_row >= segment.num_tokens * args.group) return;
  const int tokens = min(segment.num_tokens, CeilDiv(first_row + kRows, args.group));
  const BlockWork work = {.sequence = segment,
                          .first_key = table.first_keys[blockIdx.z],
                          .kv_head = static_cast<int>(blockIdx.x),
                          .first_row = first_row,
                          .first_tile = 0,
                          .end_tile = CeilDiv(segment.first_position + tokens, kTileKeys)};
  Attend<kDim, kTail>(args, work, [&](const QueryRow& row, float) {
    return args.out.Row<Bf16>(segment.first_row + row.token) + row.head * args.head_dim;
  });
}

// The grid is row tiles and heads, so that the blocks which run together read the same keys.
template <int kDim>
__global__ void __launch_bounds__(kThreads, kDim > 64 ? kBlocksPerSm : 3)
    FlashUnmaskedKernel(const __grid_constant__ FlashArgs args) {
  BeginKernel();
  const int tokens = args.out.rows;
  const BlockWork work = {.sequence = {.num_tokens = tokens},
                          .first_key = 0,
                          .kv_head = static_cast<int>(blockIdx.y),
                          .first_row = static_cast<int>(blockIdx.x * kRows),
                          .first_tile = 0,
                          .end_tile = CeilDiv(tokens, kTileKeys)};
  Attend<kDim, 0, false>(args, work, [&](const QueryRow& row, float) {
    return args.out.Row<Bf16>(row.token) + row.head * args.head_dim;
  });
}

// The grid is KV heads within row tiles, and pieces.
template <int kDim>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    FlashDecodeKernel(const __grid_constant__ FlashArgs args, const __grid_constant__ Splits splits,
                      const int32_t* slots, const int32_t* positions) {
  AdmitNextKernel();
  const int tokens = splits.unit_tokens;
  const auto count_tiles = [&](int unit) {
    return CeilDiv(LoadBatchValue(positions + unit * tokens) + tokens, kTileKeys);
  };
  Piece piece(splits, Piece::OfBlock(), count_tiles);
  const int first = piece.unit() * tokens;
  const Segment sequence = {LoadBatchValue(slots + first), first, tokens,
                            LoadBatchValue(positions + first)};
  if (!piece.Claim(count_tiles(piece.unit()))) return;
  AwaitInputs();
  piece.Announce(splits);
  const BlockWork work = {.sequence = sequence,
                          .first_key = 0,
                          .kv_head = static_cast<int>(blockIdx.x % args.kv_heads),
                          .first_row = static_cast<int>(blockIdx.x / args.kv_heads * kRows),
                          .first_tile = piece.first_tile(),
                          .end_tile = piece.end_tile()};
  Attend<kDim, 0>(args, work, [&](const QueryRow& row, float log_sum) {
    const int unit_row = row.token * splits.heads + row.head;
    if (LaneIndex() % 4 == 0) piece.StoreLogSum(splits, unit_row, log_sum);
    return piece.Destination(splits, unit_row);
  });
}

template <int kDim, int kTail>
void LaunchPrefill(Stream& stream, const FlashArgs& args, const SegmentTable& table) {
  const dim3 grid(args.kv_heads, CeilDiv(table.max_tokens * args.group, kRows), table.size);
  stream.Launch(FlashPrefillKernel<kDim, kTail>, {grid, kThreads, 2 * sizeof(Stage<kDim, kTail>)},
                args, table);
}

template <int kDim>
void LaunchDecode(Stream& stream, const FlashArgs& args, const Batch& batch) {
  Scratch scratch(stream);
  const int row_tiles = CeilDiv(batch.rows_per_decode * args.group, kRows);
  const Splits splits = PlanSplits(scratch, {.out = args.out.Rows(0, batch.num_decode_tokens),
                                             .heads = args.kv_heads * args.group,
                                             .unit_tokens = batch.rows_per_decode,
                                             .max_tiles = CeilDiv(batch.position_limit, kTileKeys),
                                             .blocks_per_piece = args.kv_heads * row_tiles,
                                             .resident_blocks = kBlocksPerSm * stream.num_sms()});
  const dim3 grid = splits.Grid(args.kv_heads * row_tiles);
  stream.Launch(FlashDecodeKernel<kDim>, {grid, kThreads, 2 * sizeof(Stage<kDim, 0>)}, args, splits,
                batch.slots, batch.positions);
  MergeSplits(stream, splits);
}

}  // namespace

void FlashPrefill(Stream& stream, const FlashArgs& args, const SegmentTable& table) {
  if (args.has_tail && stream.chip().mla_prefill != nullptr) {
    stream.chip().mla_prefill(stream, args, table);
  } else if (args.has_tail) {
    LaunchPrefill<kNopeDim, kRopeDim>(stream, args, table);
  } else if (args.head_dim > 64) {
    LaunchPrefill<128, 0>(stream, args, table);
  } else {
    LaunchPrefill<64, 0>(stream, args, table);
  }
}

void FlashUnmasked(Stream& stream, const FlashArgs& args) {
  const dim3 grid(CeilDiv(args.out.rows, kRows), args.kv_heads);
  if (args.head_dim > 64) {
    stream.Launch(FlashUnmaskedKernel<128>, {grid, kThreads, 2 * sizeof(Stage<128, 0>)}, args);
  } else {
    stream.Launch(FlashUnmaskedKernel<64>, {grid, kThreads, 2 * sizeof(Stage<64, 0>)}, args);
  }
}

void FlashDecode(Stream& stream, const FlashArgs& args, const Batch& batch) {
  if (batch.num_decode_tokens == 0) return;
  if (args.head_dim > 64) {
    LaunchDecode<128>(stream, args, batch);
  } else {
    LaunchDecode<64>(stream, args, batch);
  }
}

}  // namespace hadal::gpu
