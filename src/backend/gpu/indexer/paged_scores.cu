// Indexer scores for any batch, straight from the pages. Bound by reading keys in decode, and by
// the tensor cores in prefill.
//
// The keys of all rows are laid end to end and divided evenly among the blocks, on the device, so
// one graph serves every context length. A block copies a row's query to shared memory. Its warps
// then take 32 keys at a time into registers as the A operand, and run through the heads. Rounded
// queries and keys are exact in BF16.
#include <algorithm>

#include "backend/gpu/core/batch_rows.cuh"
#include "backend/gpu/indexer/index_vector.cuh"
#include "backend/gpu/indexer/scores.cuh"

namespace hadal::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerSm = 2;
constexpr int kTileKeys = 32;
constexpr int kRoundKeys = kWarps * kTileKeys;
constexpr int kRoundThreads = 128;

// A vector is 16 chunks of eight values. Lane 4g + t takes every fourth 16 bytes of a key, from the
// t-th on, which gives it four chunks; the query is laid out to match.
template <CacheFormat kFormat>
constexpr int kChunksPerLoad = 2 * kIndexDim / KeyValueBytes(kFormat);

struct Query {
  uint4 chunks[kMaxIndexHeads / 8][4][32];  // [head / 8][a lane's chunk][4 * (head % 8) + t]
  float weights[kMaxIndexHeads];
};
static_assert(sizeof(Query) == sizeof(RoundedQuery));

template <CacheFormat kFormat>
__device__ uint4 RoundQuery(IndexVector& q, float& weight) {
  if constexpr (kFormat != CacheFormat::kBf16 && kFormat != CacheFormat::kKeyFp4) q.Transform();
  if constexpr (kFormat == CacheFormat::kIndexFp8) {
    float scale;
    const uint2 bytes = q.PackFp8(scale);
    weight *= scale;
    return WidenFp8(bytes);
  } else {
    if constexpr (kFormat != CacheFormat::kBf16) q.Scale(PowerOfTwo(q.RoundToFp4()));
    return Pack8(q.values);
  }
}

// The grid is [rows, runs of heads]. Heads past the last are zero.
template <CacheFormat kFormat>
__global__ void __launch_bounds__(kRoundThreads)
    RoundQueriesKernel(const int32_t* positions, SelectEntriesArgs args, Query* queries) {
  constexpr int kRun = kChunksPerLoad<kFormat>;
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
  const int t = IndexLane() / kRun % 4;
  const int chunk = IndexLane() / (4 * kRun) * kRun + IndexLane() % kRun;
  queries[row].chunks[head / 8][chunk][4 * (head % 8) + t] = RoundQuery<kFormat>(q, weight);
  if (IndexLane() == 0) queries[row].weights[head] = weight;
}

template <CacheFormat kFormat>
__device__ void PrefetchTile(KeyAddress tile) {
  constexpr int kBytes = KeyValueBytes(kFormat);
  for (int i = 0; i < kBytes; i += 64) Prefetch(tile.values + LaneIndex() * kBytes + i);
  if (kFormat != CacheFormat::kBf16) Prefetch(tile.scales + LaneIndex());
}

// A lane's share of a tile as it is stored: of keys g, g + 8 and so on, with g = lane / 4.
template <CacheFormat kFormat>
struct TileKeys {
  static constexpr int kLoads = 4 / kChunksPerLoad<kFormat>;

  __device__ explicit TileKeys(KeyAddress tile) {
    const int g = LaneIndex() / 4;
    const int t = LaneIndex() % 4;
    if (kFormat == CacheFormat::kIndexFp8) scale = __uint_as_float(tile.scales[8 * t + g]);
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const std::byte* values = tile.values + (8 * key + g) * KeyValueBytes(kFormat);
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        raw[key][i] = reinterpret_cast<const uint4*>(values)[4 * i + t];
      if (kFormat == CacheFormat::kIndexFp4) {
        scale_codes[key] = reinterpret_cast<const uint8_t*>(tile.scales + 8 * key + g)[t];
      }
    }
  }

  // The lane's four chunks of a key, as BF16.
  __device__ void Widen(int key, uint4 (&chunks)[4]) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 words = raw[key][i];
      if constexpr (kFormat == CacheFormat::kBf16) {
        chunks[i] = words;
      } else if constexpr (kFormat == CacheFormat::kIndexFp8) {
        chunks[2 * i] = WidenFp8({words.x, words.y});
        chunks[2 * i + 1] = WidenFp8({words.z, words.w});
      } else {
        chunks[0] = WidenFp4(words.x, scale_codes[key]);
        chunks[1] = WidenFp4(words.y, scale_codes[key]);
        chunks[2] = WidenFp4(words.z, scale_codes[key]);
        chunks[3] = WidenFp4(words.w, scale_codes[key]);
      }
    }
  }

  uint4 raw[4][kLoads];
  uint32_t scale_codes[4];  // E2M1
  float scale = 1;          // E4M3: of key 8t + g.
};

// Returns the score of key 8t + g in lane 4g + t. A key that was never written spoils only its own.
template <CacheFormat kFormat>
__device__ float ScoreTile(const Query& query, int heads, const TileKeys<kFormat>& tile) {
  const int t = LaneIndex() % 4;
  uint4 keys[4][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) tile.Widen(i, keys[i]);
  float sums[4] = {};
#pragma unroll 2
  for (int head = 0; head < heads; head += 8) {
    float dots[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const uint4 q = query.chunks[head / 8][chunk][LaneIndex()];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4& upper = keys[2 * half][chunk];
        const uint4& lower = keys[2 * half + 1][chunk];
        MmaBf16(dots[half], {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
        MmaBf16(dots[half], {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
      }
    }
    const float2 weights = reinterpret_cast<const float2*>(query.weights + head)[t];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] += weights.x * fmaxf(dots[i / 2][i % 2 * 2], 0.0F);
      sums[i] += weights.y * fmaxf(dots[i / 2][i % 2 * 2 + 1], 0.0F);
    }
  }
  return tile.scale * SumAndScatter(sums);
}

// Scores entries `begin` to `end` of a row. Keys are sent for one tile ahead, and their page is
// looked up two ahead.
template <CacheFormat kFormat>
__device__ void ScoreRange(const Batch& batch, const SelectEntriesArgs& args, const Query* queries,
                           const Scores& scores, int row, int slot, int position, int begin,
                           int end) {
  __shared__ Query query;
  const int visible = args.keys.VisibleEntries(position);
  const int32_t* pages = batch.page_table.Row<int32_t>(slot);
  end = min(end, visible);
  const auto locate = [&](int entry) {
    return LocateKey(args.keys, pages, entry < end ? entry : begin);
  };
  int entry = begin + WarpIndex() * kTileKeys;
  const KeyAddress tile = locate(entry);
  KeyAddress next = locate(entry + kRoundKeys);
  PrefetchTile<kFormat>(tile);
  AwaitInputs();
  __syncthreads();  // Other warps may still be using the previous row's query.
  for (int piece = threadIdx.x; piece < sizeof(Query) / sizeof(uint4); piece += kThreads) {
    CopyAsync16(reinterpret_cast<uint4*>(&query) + piece,
                reinterpret_cast<const uint4*>(queries + row) + piece);
  }
  CommitCopies();
  TileKeys<kFormat> keys(tile);
  AwaitCopies<0>();
  __syncthreads();
  for (; entry < end; entry += kRoundKeys) {
    PrefetchTile<kFormat>(next);
    const KeyAddress after_next = locate(entry + 2 * kRoundKeys);
    const float score = ScoreTile<kFormat>(query, args.weights.cols, keys);
    keys = TileKeys<kFormat>(next);
    scores.Store(row, entry + LaneIndex() % 4 * 8 + LaneIndex() / 4, score, visible);
    next = after_next;
  }
}

template <CacheFormat kFormat>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    PagedScoresKernel(Batch batch, SelectEntriesArgs args, const Query* queries, Scores scores) {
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
      ScoreRange<kFormat>(batch, args, queries, scores, first_row + lane, of_row(slot),
                          of_row(position), of_row(max(begin - row_begin, 0)) * kRoundKeys,
                          of_row(min(end - row_begin, rounds)) * kRoundKeys);
    }
    passed = __shfl_sync(kAllLanes, row_end, kWarpSize - 1);
  }
}

// Keys in kKeyFp4 lie as those in kIndexFp4 do.
template <CacheFormat kFormat, CacheFormat kLayout = kFormat>
void Launch(Stream& stream, const Batch& batch, const SelectEntriesArgs& args, Query* queries,
            const Scores& scores) {
  stream.Launch(
      RoundQueriesKernel<kFormat>,
      {dim3(batch.num_tokens, kMaxIndexHeads * kIndexLanes / kRoundThreads), kRoundThreads},
      batch.positions, args, queries);
  const int64_t most_rounds = batch.num_tokens * scores.stride / kRoundKeys;
  const int blocks = std::min<int64_t>(most_rounds, kBlocksPerSm * stream.num_sms());
  stream.Launch(PagedScoresKernel<kLayout>,
                {.grid = dim3(blocks), .block = kThreads, .stage = OpStage::kScores}, batch, args,
                queries, scores);
}

}  // namespace

void ScorePagedKeys(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                    RoundedQuery* queries, const Scores& scores) {
  using enum CacheFormat;
  const auto launch = args.keys.format == kIndexFp8   ? Launch<kIndexFp8>
                      : args.keys.format == kIndexFp4 ? Launch<kIndexFp4>
                      : args.keys.format == kKeyFp4   ? Launch<kKeyFp4, kIndexFp4>
                                                      : Launch<kBf16>;
  launch(stream, batch, args, reinterpret_cast<Query*>(queries), scores);
}

}  // namespace hadal::gpu
