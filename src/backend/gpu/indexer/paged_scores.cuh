// Indexer scores for any batch, straight from the pages. Bound by reading keys in decode, and by
// the tensor cores in prefill.
//
// The keys of all rows are laid end to end and divided evenly among the blocks, on the device, so
// one graph serves every context length. A block copies a row's query to shared memory. Its warps
// then take 32 keys at a time into registers as the A operand.
//
// A Scorer, for keys in one layout, has:
// - Query, which fits a RoundedQuery, and StoreHead(query, head, rotated and transformed q,
// weight);
// - PublishQuery(), the barrier after the query's copy;
// - Score(query, heads, keys), which returns the score of key 8t + g in lane 4g + t. All warps of
//   a block call it together, and a key that was never written spoils only its own score;
// - perhaps PrefetchKeys(tile), to take the place of PrefetchTile within a row.
#pragma once

#include <algorithm>

#include "backend/gpu/core/batch_rows.cuh"
#include "backend/gpu/indexer/index_vector.cuh"
#include "backend/gpu/indexer/scores.cuh"

namespace hadal::gpu::paged_scores {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kBlocksPerSm = 2;
inline constexpr int kTileKeys = 32;
inline constexpr int kRoundKeys = kWarps * kTileKeys;
inline constexpr int kRoundThreads = 128;

// The grid is [rows, runs of heads]. Heads past the last are zero.
template <typename Scorer>
__global__ void __launch_bounds__(kRoundThreads)
    RoundQueriesKernel(const int32_t* positions, SelectEntriesArgs args,
                       typename Scorer::Query* queries) {
  AdmitNextKernel();
  const int row = blockIdx.x;
  const int position = LoadBatchValue(positions + row);
  const IndexRotation rotation(args.rope_kind, TurnOf(args.rope, position, LaneIndex()));
  AwaitInputs();
  if (args.keys.VisibleEntries(position) <= args.selection.cols) return;
  const int head = (blockIdx.y * kRoundThreads + threadIdx.x) / kIndexLanes;
  IndexVector q = {};
  float weight = 0;
  if (head < args.weights.cols) {
    q = IndexVector::Load(args.q.Row<Bf16>(row) + head * kIndexDim);
    weight = args.weights.Row<float>(row)[head];
  }
  q.Rotate(rotation);
  if (args.keys.format == CacheFormat::kIndexFp8 || args.keys.format == CacheFormat::kIndexFp4) {
    q.Transform();
  }
  Scorer::StoreHead(queries[row], head, q, weight);
}

template <CacheFormat kLayout>
__device__ void PrefetchTile(KeyAddress tile) {
  constexpr int kBytes = KeyValueBytes(kLayout);
  for (int i = 0; i < kBytes; i += 64) Prefetch(tile.values + LaneIndex() * kBytes + i);
  if (kLayout != CacheFormat::kBf16) Prefetch(tile.scales + LaneIndex());
}

// A lane's share of a tile as it is stored. Lane 4g + t has keys g, g + 8 and so on, and of each
// every fourth 16 bytes from the t-th on.
template <CacheFormat kLayout>
struct TileKeys {
  static constexpr int kLoads = KeyValueBytes(kLayout) / 64;

  __device__ explicit TileKeys(KeyAddress tile) {
    const int g = LaneIndex() / 4;
    const int t = LaneIndex() % 4;
    if (kLayout == CacheFormat::kIndexFp8) scale = __uint_as_float(tile.scales[8 * t + g]);
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const std::byte* values = tile.values + (8 * key + g) * KeyValueBytes(kLayout);
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        raw[key][i] = reinterpret_cast<const uint4*>(values)[4 * i + t];
      if (kLayout == CacheFormat::kIndexFp4) scale_codes[key] = tile.scales[8 * key + g];
    }
  }

  // Of the lane's own 32 values.
  __device__ uint32_t OwnScaleCode(int key) const {
    return scale_codes[key] >> LaneIndex() % 4 * 8 & 0xff;
  }

  uint4 raw[4][kLoads];
  uint32_t scale_codes[4];  // E2M1
  float scale = 1;          // E4M3: of key 8t + g.
};

// Scores entries `begin` to `end` of a row. Keys are sent for one tile ahead, and their page is
// looked up two ahead.
template <typename Scorer>
__device__ void ScoreRange(const Batch& batch, const SelectEntriesArgs& args,
                           const typename Scorer::Query* queries, const Scores& scores, int row,
                           int slot, int position, int begin, int end) {
  constexpr CacheFormat kLayout = Scorer::kLayout;
  __shared__ __align__(1024) typename Scorer::Query query;
  const int visible = args.keys.VisibleEntries(position);
  const int32_t* pages = batch.page_table.Row<int32_t>(slot);
  end = min(end, visible);
  const int own = WarpIndex() * kTileKeys;
  const auto locate = [&](int first) {
    return LocateKey(args.keys, pages, first + own < end ? first + own : begin);
  };
  const KeyAddress tile = locate(begin);
  KeyAddress next = locate(begin + kRoundKeys);
  PrefetchTile<kLayout>(tile);
  AwaitInputs();
  __syncthreads();  // Other warps may still be using the previous row's query.
  for (int piece = threadIdx.x; piece < sizeof(query) / sizeof(uint4); piece += kThreads) {
    CopyAsync16(reinterpret_cast<uint4*>(&query) + piece,
                reinterpret_cast<const uint4*>(queries + row) + piece);
  }
  CommitCopies();
  TileKeys<kLayout> keys(tile);
  AwaitCopies<0>();
  Scorer::PublishQuery();
  for (int first = begin; first < end; first += kRoundKeys) {
    const bool continues = first + kRoundKeys < end;
    if constexpr (requires { Scorer::PrefetchKeys(next); }) {
      if (continues) Scorer::PrefetchKeys(next);
    } else {
      if (continues) PrefetchTile<kLayout>(next);
    }
    const KeyAddress after_next = locate(first + 2 * kRoundKeys);
    const float score = Scorer::Score(query, args.weights.cols, keys);
    if (continues) keys = TileKeys<kLayout>(next);
    scores.Store(row, first + own + LaneIndex() % 4 * 8 + LaneIndex() / 4, score, visible);
    next = after_next;
  }
}

template <typename Scorer>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    PagedScoresKernel(Batch batch, SelectEntriesArgs args, const typename Scorer::Query* queries,
                      Scores scores) {
  AdmitNextKernel();
  const auto rounds_at = [&](int position) {
    const int visible = args.keys.VisibleEntries(position);
    return visible > args.selection.cols ? CeilDiv(visible, kRoundKeys) : 0;
  };
  int total = 0;
  for (int row = LaneIndex(); row < batch.num_tokens; row += kWarpSize) {
    total += rounds_at(LoadBatchValue(batch.positions + row));
  }
  total = WarpSum(total);
  const int share = CeilDiv(total, gridDim.x);
  const int begin = blockIdx.x * share;
  const int end = min(begin + share, total);
  if (begin >= end) {
    // Idle blocks give up their registers at once. One that waits keeps the kernels in order.
    if (blockIdx.x == 0) AwaitInputs();
    return;
  }

  // Every warp finds the same rows, looking at one row per lane.
  for (int first_row = 0, passed = 0; passed < end; first_row += kWarpSize) {
    const int row = first_row + LaneIndex();
    const int slot = row < batch.num_tokens ? LoadBatchValue(batch.slots + row) : 0;
    const int position = row < batch.num_tokens ? LoadBatchValue(batch.positions + row) : -1;
    const int rounds = rounds_at(position);
    const int row_end = passed + WarpPrefixSum(rounds);
    const int row_begin = row_end - rounds;
    uint32_t lanes = __ballot_sync(kAllLanes, max(begin, row_begin) < min(end, row_end));
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const auto of_row = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
      ScoreRange<Scorer>(batch, args, queries, scores, first_row + lane, of_row(slot),
                         of_row(position), of_row(max(begin - row_begin, 0)) * kRoundKeys,
                         of_row(min(end - row_begin, rounds)) * kRoundKeys);
    }
    passed = __shfl_sync(kAllLanes, row_end, kWarpSize - 1);
  }
}

template <typename Scorer>
void Launch(Stream& stream, const Batch& batch, const SelectEntriesArgs& args, RoundedQuery* room,
            const Scores& scores) {
  static_assert(sizeof(typename Scorer::Query) <= sizeof(RoundedQuery));
  auto* queries = reinterpret_cast<typename Scorer::Query*>(room);
  stream.Launch(
      RoundQueriesKernel<Scorer>,
      {dim3(batch.num_tokens, kMaxIndexHeads * kIndexLanes / kRoundThreads), kRoundThreads},
      batch.positions, args, queries);
  const int64_t most_rounds = batch.num_tokens * scores.stride / kRoundKeys;
  const int blocks = std::min<int64_t>(most_rounds, kBlocksPerSm * stream.num_sms());
  stream.Launch(PagedScoresKernel<Scorer>,
                {.grid = dim3(blocks), .block = kThreads, .stage = OpStage::kScores}, batch, args,
                queries, scores);
}

}  // namespace hadal::gpu::paged_scores
