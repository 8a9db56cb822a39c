// Indexer scores for a prompt on Hopper's FP8 tensor cores, which bound its speed.
//
// One kernel gathers the sequence's keys as E4M3 in wgmma's layout. E2M1 values times their group's
// scale are exact there, unless two groups of a vector differ by a factor above 2^13.
//
// Another rounds the queries to the same layout.
//
// In the third, each warpgroup holds two queries as the B operand, and one more warp streams tiles
// of keys past all of them. While one warpgroup sums over its heads, the others multiply.
#include <algorithm>

#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/indexer/index_vector.cuh"
#include "backend/gpu/indexer/scores.cuh"
#include "backend/gpu/indexer/sm90/prefill_scores.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kTileKeys = 64;
constexpr int kStages = 8;
constexpr int kWarpgroups = 3;
constexpr int kBlockQueries = 2 * kWarpgroups;
constexpr int kMathThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kGatherThreads = 256;

// 64 vectors of E4M3 as a SwizzledOperand.
struct VectorTile {
  // All kIndexLanes lanes of a vector bring their part.
  __device__ void Store(int vector, uint2 bytes) {
    parts[vector][IndexLane() ^ (vector % 8 * 2)] = bytes;
  }

  uint2 parts[64][kIndexLanes];
};

__global__ void __launch_bounds__(kGatherThreads)
    GatherKeysKernel(PagedCache cache, const int32_t* pages, int count, VectorTile* tiles,
                     float* scales) {
  BeginKernel();
  const int key = (blockIdx.x * kGatherThreads + threadIdx.x) / kIndexLanes;
  const KeyAddress address = LocateKey(cache, pages, min(key, count - 1));
  uint2 bytes;
  float scale;
  if (cache.format == CacheFormat::kIndexFp8) {
    bytes = reinterpret_cast<const uint2*>(address.values)[IndexLane()];
    scale = __uint_as_float(*address.scales);
  } else {
    const uint32_t word = reinterpret_cast<const uint32_t*>(address.values)[IndexLane()];
    IndexVector vector;
    Unpack8(WidenFp4(word, *address.scales >> IndexLane() / kFp4GroupLanes * 8 & 0xff),
            vector.values);
    bytes = vector.PackFp8(scale);
  }
  tiles[key / kTileKeys].Store(key % kTileKeys, bytes);
  if (IndexLane() == 0) scales[key] = scale;
}

struct Query {
  VectorTile heads;
  float weights[kMaxIndexHeads];
};
static_assert(sizeof(Query) <= sizeof(RoundedQuery));

// Two warps round one query, each 32 of its heads. Heads past the last are zero.
template <bool kKeyFp4>
__global__ void __launch_bounds__(2 * kWarpSize)
    RoundQueriesKernel(SelectEntriesArgs args, int first_position, Query* queries) {
  constexpr int kInFlight = 8;
  const int row = blockIdx.x;
  const IndexRotation rotation(args.rope_kind,
                               TurnOf(args.rope, first_position + row, LaneIndex()));
  BeginKernel();
#pragma unroll 1
  for (int first = threadIdx.x / kIndexLanes; first < kMaxIndexHeads; first += 4 * kInFlight) {
    uint4 raw[kInFlight] = {};
    float raw_weights[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int head = first + 4 * i;
      if (head >= args.weights.cols) continue;
      raw[i] =
          reinterpret_cast<const uint4*>(args.q.Row<Bf16>(row) + head * kIndexDim)[IndexLane()];
      raw_weights[i] = args.weights.Row<float>(row)[head];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      IndexVector q;
      Unpack8(raw[i], q.values);
      q.Rotate(rotation);
      if (!kKeyFp4) q.Transform();
      if (kKeyFp4 || args.keys.format == CacheFormat::kIndexFp4)
        q.Scale(PowerOfTwo(q.RoundToFp4()));
      float scale;
      queries[row].heads.Store(first + 4 * i, q.PackFp8(scale));
      if (IndexLane() == 0) queries[row].weights[first + 4 * i] = raw_weights[i] * scale;
    }
  }
}

struct ScoreParams {
  SelectEntriesArgs args;
  int first_position;
  const Query* queries;
  const VectorTile* key_tiles;
  const float* key_scales;
  Scores scores;
};

struct SharedState {
  VectorTile queries[kBlockQueries];
  VectorTile keys[kStages];
  float key_scales[kStages][kTileKeys];
  float weights[kBlockQueries][kMaxIndexHeads];
  Barrier full[kStages];
  Barrier empty[kStages];
  Barrier has_queries;
};

// Rows past the last repeat it.
__device__ void FetchQueries(const ScoreParams& params, SharedState& shared, int first_row,
                             int last_row) {
  shared.has_queries.ArriveExpecting(kBlockQueries * sizeof(Query));
  for (int i = 0; i < kBlockQueries; ++i) {
    const Query& query = params.queries[min(first_row + i, last_row)];
    CopyBulk(&shared.queries[i], &query.heads, sizeof(query.heads), shared.has_queries);
    CopyBulk(shared.weights[i], query.weights, sizeof(query.weights), shared.has_queries);
  }
}

__device__ void StreamKeys(const ScoreParams& params, SharedState& shared, int first_tile,
                           int num_tiles) {
  for (int i = 0; i < num_tiles; ++i) {
    const int stage = i % kStages;
    Barrier& full = shared.full[stage];
    shared.empty[stage].Wait((i / kStages + 1) % 2);
    full.ArriveExpecting(sizeof(VectorTile) + sizeof(shared.key_scales[0]));
    CopyBulk(&shared.keys[stage], params.key_tiles + first_tile + i, sizeof(VectorTile), full);
    CopyBulk(shared.key_scales[stage], params.key_scales + (first_tile + i) * kTileKeys,
             sizeof(shared.key_scales[0]), full);
  }
}

// A warpgroup scores its two queries. Lane 4g + t ends up with query t / 2 and key g + 8 * (t % 2)
// of its warp's 16.
__device__ void ScoreTiles(const ScoreParams& params, SharedState& shared, int first_row,
                           int first_tile, int num_tiles) {
  const int num_rows = params.args.q.rows;
  const int warpgroup = WarpgroupIndex();
  shared.has_queries.Wait(0);

  const int t = LaneIndex() % 4;
  float2 weights[2][kMaxIndexHeads / 8];
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    weights[j / 8][j % 8] =
        reinterpret_cast<const float2*>(shared.weights[2 * warpgroup + j / 8])[j % 8 * 4 + t];
  }
  const int row = first_row + 2 * warpgroup + t / 2;
  const int visible =
      row < num_rows ? params.args.keys.VisibleEntries(params.first_position + row) : 0;
  const int key = WarpIndex() % 4 * 16 + t % 2 * 8 + LaneIndex() / 4;
  const uint64_t queries = SwizzledOperand(&shared.queries[2 * warpgroup]);

  float dots[64] = {};
  float sums[4] = {};
  float scale = 0;
  const auto store = [&](int tile, int limit) {
    params.scores.Store(row, tile * kTileKeys + key, scale * SumAndScatter(sums), limit);
  };
  for (int i = 0; i < num_tiles; ++i) {
    const int stage = static_cast<unsigned>(i) % kStages;
    shared.full[stage].Wait(static_cast<unsigned>(i) / kStages % 2);
    const uint64_t keys = SwizzledOperand(&shared.keys[stage]);
    PinRegisters(dots);
    BeginWgmma();
#pragma unroll
    for (int k = 0; k < 4; ++k) WgmmaE4m3(dots, keys + 2 * k, queries + 2 * k, k > 0);
    CommitWgmma();
    // The previous tile's shuffles and stores hide behind this one's products.
    store(first_tile + max(i - 1, 0), i > 0 ? visible : 0);
    scale = shared.key_scales[stage][key];
    AwaitWgmma<0>();
    PinRegisters(dots);
    __syncwarp();
    if (LaneIndex() == 0) shared.empty[stage].Arrive();
#pragma unroll
    for (int value = 0; value < 4; ++value) {
      sums[value] = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        // x + |x| is twice the ReLU, and issues at twice the rate of a maximum.
        const float* pair = &dots[value / 2 * 32 + 4 * j + value % 2 * 2];
        sums[value] += weights[value / 2][j].x * (pair[0] + fabsf(pair[0]));
        sums[value] += weights[value / 2][j].y * (pair[1] + fabsf(pair[1]));
      }
    }
  }
  store(first_tile + num_tiles - 1, visible);
}

// Blocks are [queries, share of their keys], the queries that see most first.
__global__ void __launch_bounds__(kMathThreads + kWarpSize, 1)
    PrefillScoresKernel(ScoreParams params) {
  extern __shared__ std::byte shared_bytes[];
  auto& shared =
      *reinterpret_cast<SharedState*>(shared_bytes + -SharedAddress(shared_bytes) % 1024);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].Init(1);
    shared.empty[threadIdx.x].Init(kMathThreads / kWarpSize);
    if (threadIdx.x == 0) shared.has_queries.Init(1);
    FenceAsyncProxy();
  }
  __syncthreads();
  BeginKernel();
  const int first_row = (gridDim.x - 1 - blockIdx.x) * kBlockQueries;
  const int last_row = min(first_row + kBlockQueries, static_cast<int>(params.args.q.rows)) - 1;
  const int tiles =
      CeilDiv(params.args.keys.VisibleEntries(params.first_position + last_row), kTileKeys);
  const int first_tile = tiles * blockIdx.y / gridDim.y;
  const int num_tiles = tiles * (blockIdx.y + 1) / gridDim.y - first_tile;
  if (num_tiles == 0) return;
  if (threadIdx.x < kMathThreads) {
    ScoreTiles(params, shared, first_row, first_tile, num_tiles);
  } else if (threadIdx.x == kMathThreads) {
    FetchQueries(params, shared, first_row, last_row);
    StreamKeys(params, shared, first_tile, num_tiles);
  }
}

}  // namespace

GatheredKeys TakeGatheredKeys(Scratch& scratch, int64_t count) {
  const int64_t tiles = CeilDiv(count, kTileKeys);
  return {scratch.Take<VectorTile>(tiles), scratch.Take<float>(tiles * kTileKeys)};
}

void ScorePrompt(Stream& stream, const int32_t* pages, int first_position,
                 const SelectEntriesArgs& args, const GatheredKeys& keys, RoundedQuery* queries,
                 const Scores& scores) {
  const int num_rows = args.q.rows;
  const int count = args.keys.VisibleEntries(first_position + num_rows - 1);
  const int tiles = CeilDiv(count, kTileKeys);
  auto* key_tiles = static_cast<VectorTile*>(keys.values);
  stream.Launch(GatherKeysKernel,
                {dim3(tiles * (kTileKeys * kIndexLanes / kGatherThreads)), kGatherThreads},
                args.keys, pages, count, key_tiles, keys.scales);
  auto* rounded = reinterpret_cast<Query*>(queries);
  stream.Launch(args.keys.format == CacheFormat::kKeyFp4 ? RoundQueriesKernel<true>
                                                         : RoundQueriesKernel<false>,
                {dim3(num_rows), 2 * kWarpSize}, args, first_position, rounded);

  // Each share fetches its queries again and starts with empty stages. That is always worth it to
  // use idle SMs, but to even out the last round of blocks only if the shares stay long.
  const int query_blocks = CeilDiv(num_rows, kBlockQueries);
  const int shares =
      std::max({std::min(stream.num_sms() / query_blocks, tiles / 8),
                std::min(CeilDiv(8 * stream.num_sms(), query_blocks), tiles / 256), 1});
  stream.Launch(PrefillScoresKernel,
                {.grid = dim3(query_blocks, shares),
                 .block = kMathThreads + kWarpSize,
                 .shared_bytes = sizeof(SharedState) + 1024,
                 .stage = OpStage::kScores},
                {args, first_position, rounded, key_tiles, keys.scales, scores});
}

}  // namespace hadal::gpu::sm90
