// Indexer scores for a prompt on Hopper's FP8 tensor cores, which bound its speed.
//
// One kernel gathers the sequence's keys as E4M3 in wgmma's layout. E2M1 values times their group's
// scale are exact there, unless two groups of a vector differ by a factor above 2^13.
//
// Another rounds the queries to the same layout.
//
// In the third, each warpgroup holds two queries as the B operand, and one more warp streams tiles
// of keys past all of them. While one warpgroup sums over its heads, the others multiply.
//
// Twice the ReLU is x + |x|. Summed over the heads, the first part is one product with the weighted
// sum of the heads, which rides along as a few more columns. That leaves one instruction for a
// head.
#include <algorithm>

#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/indexer/index_vector.cuh"
#include "backend/gpu/indexer/scores.cuh"
#include "backend/gpu/indexer/sm90/kernels.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kTileKeys = 64;
constexpr int kStages = 8;
constexpr int kWarpgroups = 3;
constexpr int kBlockQueries = 2 * kWarpgroups;
constexpr int kMathThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kGatherThreads = 256;
constexpr int kSumTerms = 4;  // The sum of the heads in E4M3, and three times what is left of it.
constexpr int kDots = kMaxIndexHeads + kSumTerms;  // In each thread.
// With fewer heads, scores that are exactly 0 are common, and must tie.
constexpr int kMinHeadsToSum = 32;

// Vectors of E4M3 in a SwizzledOperand.
template <int kCount>
struct Vectors {
  // All kIndexLanes lanes of a vector bring their part. These start at the operand's `first_row`.
  __device__ void Store(int vector, uint2 bytes, int first_row = 0) {
    parts[vector][IndexLane() ^ ((first_row + vector) % 8 * 2)] = bytes;
  }

  uint2 parts[kCount][kIndexLanes];
};
using VectorTile = Vectors<64>;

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
  Vectors<kSumTerms> sum;
  float weights[kMaxIndexHeads + kSumTerms];
};
static_assert(sizeof(Query) <= sizeof(RoundedQuery));

__device__ void AddFp8(IndexVector& sum, uint2 bytes, float factor) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = UnpackE4m3((i < 2 ? bytes.x : bytes.y) >> i % 2 * 16);
    sum.values[2 * i] += factor * pair.x;
    sum.values[2 * i + 1] += factor * pair.y;
  }
}

// Both warps of the block bring the sums of their lanes' heads.
__device__ void StoreSum(IndexVector sum, int row, Query& query) {
  __shared__ IndexVector others[kIndexLanes];
  for (float& value : sum.values) value += __shfl_xor_sync(kAllLanes, value, kIndexLanes);
  if (threadIdx.x >= 2 * kWarpSize - kIndexLanes) others[IndexLane()] = sum;
  __syncthreads();
  if (WarpIndex() > 0) return;
  for (int i = 0; i < 8; ++i) sum.values[i] += others[IndexLane()].values[i];
  // Keeps what is left above the least scale of PackFp8().
  const uint32_t code = max(__float_as_uint(WarpMax<kIndexLanes>(sum.Peak())) >> 23, 32U) - 16;
  sum.Scale(PowerOfTwo(254 - code));
#pragma unroll 1
  for (int term = 0; term < kSumTerms; ++term) {
    float scale;
    const uint2 bytes = sum.PackFp8(scale);
    AddFp8(sum, bytes, -scale);
    if (LaneIndex() < kIndexLanes) query.sum.Store(term, bytes, row % 2 * kSumTerms);
    if (LaneIndex() == 0) query.weights[kMaxIndexHeads + term] = scale * PowerOfTwo(code);
  }
}

// Two warps round one query, each 32 of its heads. Heads past the last are zero.
template <bool kKeyFp4>
__global__ void __launch_bounds__(2 * kWarpSize)
    RoundQueriesKernel(SelectEntriesArgs args, int first_position, Query* queries) {
  constexpr int kInFlight = 8;
  const int row = blockIdx.x;
  const IndexRotation rotation(args.rope_kind,
                               TurnOf(args.rope, first_position + row, LaneIndex()));
  BeginKernel();
  IndexVector sum = {};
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
      const uint2 bytes = q.PackFp8(scale);
      queries[row].heads.Store(first + 4 * i, bytes);
      if (IndexLane() == 0) queries[row].weights[first + 4 * i] = raw_weights[i] * scale;
      AddFp8(sum, bytes, raw_weights[i] * scale);
    }
  }
  StoreSum(sum, row, queries[row]);
}

// A block takes a run of kBlockQueries. Whole rounds of blocks take all of their keys. The runs
// that are left would fill only a part of the chip, so several blocks share the keys of each.
struct Grid {
  static Grid For(int num_rows, int tiles, int num_sms) {
    // What it costs a block to fetch its queries and to start with empty stages, in tiles.
    constexpr int kStartTiles = 6;
    const int runs = CeilDiv(num_rows, kBlockQueries);
    Grid grid = {.whole_runs = runs - runs % num_sms, .shared_runs = runs % num_sms, .shares = 1};
    const auto cost = [&](int shares) {
      return CeilDiv(grid.shared_runs * shares, num_sms) * (CeilDiv(tiles, shares) + kStartTiles);
    };
    for (int shares = 2; shares <= std::min(tiles / kStages, num_sms); ++shares) {
      if (cost(shares) < cost(grid.shares)) grid.shares = shares;
    }
    return grid;
  }

  int blocks() const { return whole_runs + shared_runs * shares; }

  int whole_runs;
  int shared_runs;
  int shares;
};

struct ScoreParams {
  SelectEntriesArgs args;
  int first_position;
  const Query* queries;
  const VectorTile* key_tiles;
  const float* key_scales;
  Scores scores;
  Grid grid;
};

// A warpgroup's B operand.
struct QueryPair {
  VectorTile heads[2];
  Vectors<kSumTerms> sums[2];
};

__device__ void StartDots(float (&d)[kDots], uint64_t keys, uint64_t queries, bool accumulate) {
  asm volatile(HADAL_WGMMA("m64n136k32.f32.e4m3.e4m3", "%68",
                           HADAL_FIRST60 ",%60,%61,%62,%63,%64,%65,%66,%67", "%69, %70, p, 1, 1")
               : HADAL_D32(0), HADAL_D32(32), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67])
               : "r"(int{accumulate}), "l"(keys), "l"(queries));
}

struct SharedState {
  QueryPair queries[kWarpgroups];
  VectorTile keys[kStages];
  float key_scales[kStages][kTileKeys];
  float weights[kBlockQueries][kMaxIndexHeads + kSumTerms];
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
    QueryPair& pair = shared.queries[i / 2];
    CopyBulk(&pair.heads[i % 2], &query.heads, sizeof(query.heads), shared.has_queries);
    CopyBulk(&pair.sums[i % 2], &query.sum, sizeof(query.sum), shared.has_queries);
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
template <bool kUsesSum>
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
  // The lane's last columns are terms of the sum of query t / 2.
  const float2 term_weights = reinterpret_cast<const float2*>(
      shared.weights[2 * warpgroup + t / 2] + kMaxIndexHeads)[t % 2];
  const int row = first_row + 2 * warpgroup + t / 2;
  const int visible =
      row < num_rows ? params.args.keys.VisibleEntries(params.first_position + row) : 0;
  const int key = WarpIndex() % 4 * 16 + t % 2 * 8 + LaneIndex() / 4;
  const uint64_t queries = SwizzledOperand(&shared.queries[warpgroup]);

  float dots[kDots] = {};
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
    for (int k = 0; k < 4; ++k) StartDots(dots, keys + 2 * k, queries + 2 * k, k > 0);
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
      const float* terms = &dots[kMaxIndexHeads + value % 2 * 2];
      const float linear = term_weights.x * terms[0] + term_weights.y * terms[1];
      sums[value] = kUsesSum && value / 2 == t / 2 ? linear : 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float* pair = &dots[value / 2 * 32 + 4 * j + value % 2 * 2];
        const auto rectify = [](float x) { return kUsesSum ? fabsf(x) : x + fabsf(x); };
        sums[value] += weights[value / 2][j].x * rectify(pair[0]);
        sums[value] += weights[value / 2][j].y * rectify(pair[1]);
      }
    }
  }
  store(first_tile + num_tiles - 1, visible);
}

// The queries that see most come first.
template <bool kUsesSum>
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
  const Grid& grid = params.grid;
  const int past_whole = blockIdx.x - grid.whole_runs;
  const int shares = past_whole < 0 ? 1 : grid.shares;
  const int share = past_whole < 0 ? 0 : past_whole / grid.shared_runs;
  const int run = blockIdx.x - share * grid.shared_runs;
  const int first_row = (grid.whole_runs + grid.shared_runs - 1 - run) * kBlockQueries;
  const int last_row = min(first_row + kBlockQueries, static_cast<int>(params.args.q.rows)) - 1;
  const int tiles =
      CeilDiv(params.args.keys.VisibleEntries(params.first_position + last_row), kTileKeys);
  const int first_tile = Uniform(tiles * share / shares);
  const int num_tiles = Uniform(tiles * (share + 1) / shares) - first_tile;
  if (num_tiles == 0) return;
  if (WarpgroupIndex() < kWarpgroups) {
    ScoreTiles<kUsesSum>(params, shared, first_row, first_tile, num_tiles);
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

  const Grid grid = Grid::For(num_rows, tiles, stream.num_sms());
  stream.Launch(
      args.weights.cols >= kMinHeadsToSum ? PrefillScoresKernel<true> : PrefillScoresKernel<false>,
      {.grid = dim3(grid.blocks()),
       .block = kMathThreads + kWarpSize,
       .shared_bytes = sizeof(SharedState) + 1024,
       .stage = OpStage::kScores},
      {args, first_position, rounded, key_tiles, keys.scales, scores, grid});
}

}  // namespace hadal::gpu::sm90
