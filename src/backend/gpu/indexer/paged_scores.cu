// Indexer scores for any batch, straight from the pages. Bound by reading keys in decode, and by
// the tensor cores in prefill.
//
// The keys of all rows are laid end to end and divided evenly among the blocks, on the device, so
// one graph serves every context length. A block prepares a row's query in shared memory. Its waves
// then take 32 keys at a time into registers as the A operand, and run through the heads. Rounded
// queries and keys are exact in BF16.
#include <algorithm>

#include "backend/gpu/core/settled.cuh"
#include "backend/gpu/indexer/index_vector.cuh"
#include "backend/gpu/indexer/scores.cuh"

namespace hadal::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWaveSize;
constexpr int kBlocksPerSm = 2;
constexpr int kTileKeys = 32;
constexpr int kRoundKeys = kWaves * kTileKeys;
constexpr int kHeadsPerPass = kThreads / kIndexLanes;

// A vector is 16 chunks of eight values. Lane 4g + t takes every fourth 16 bytes of a key, from the
// t-th on, which gives it four chunks; the query is laid out to match.
template <CacheFormat kFormat>
constexpr int kChunksPerLoad = 2 * kIndexDim / KeyValueBytes(kFormat);

struct Query {
  uint4 chunks[kMaxIndexHeads / 8][4][32];  // [head / 8][a lane's chunk][4 * (head % 8) + t]
  float weights[kMaxIndexHeads];
};

template <CacheFormat kFormat>
__device__ uint4 RoundQuery(IndexVector& q, float& weight) {
  if constexpr (kFormat != CacheFormat::kBf16) q.Transform();
  if constexpr (kFormat == CacheFormat::kIndexFp8) {
    float scale;
    const uint2 bytes = q.PackFp8(scale);
    weight *= scale;
    return WidenFp8(bytes);
  } else {
    if constexpr (kFormat == CacheFormat::kIndexFp4) q.Scale(PowerOfTwo(q.RoundToFp4()));
    return Pack8(q.values);
  }
}

// Heads past the last are zero.
template <CacheFormat kFormat>
__device__ void PrepareQuery(const SelectEntriesArgs& args, int row, const IndexRotation& rotation,
                             Query& query) {
  constexpr int kPasses = kMaxIndexHeads / kHeadsPerPass;
  constexpr int kRun = kChunksPerLoad<kFormat>;
  uint4 raw[kPasses] = {};
  float weights[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int head = pass * kHeadsPerPass + threadIdx.x / kIndexLanes;
    if (head >= args.weights.cols) continue;
    raw[pass] =
        reinterpret_cast<const uint4*>(args.q.Row<Bf16>(row))[pass * kThreads + threadIdx.x];
    weights[pass] = args.weights.Row<float>(row)[head];
  }
  const int t = IndexLane() / kRun % 4;
  const int chunk = IndexLane() / (4 * kRun) * kRun + IndexLane() % kRun;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int head = pass * kHeadsPerPass + threadIdx.x / kIndexLanes;
    IndexVector q;
    Unpack8(raw[pass], q.values);
    q.Rotate(rotation);
    query.chunks[head / 8][chunk][4 * (head % 8) + t] = RoundQuery<kFormat>(q, weights[pass]);
    if (IndexLane() == 0) query.weights[head] = weights[pass];
  }
}

template <CacheFormat kFormat>
__device__ void PrefetchTile(KeyAddress tile) {
  constexpr int kBytes = KeyValueBytes(kFormat);
  for (int i = 0; i < kBytes; i += 64) Prefetch(tile.values + LaneIndex() * kBytes + i);
  if (kFormat != CacheFormat::kBf16) Prefetch(tile.scales + LaneIndex());
}

// This lane's four chunks of a key, as BF16.
template <CacheFormat kFormat>
__device__ void LoadKey(KeyAddress tile, int key, uint4 (&chunks)[4]) {
  const int t = LaneIndex() % 4;
  const auto* source = reinterpret_cast<const uint4*>(tile.values + key * KeyValueBytes(kFormat));
#pragma unroll
  for (int i = 0; i < 4 / kChunksPerLoad<kFormat>; ++i) {
    const uint4 raw = source[4 * i + t];
    if constexpr (kFormat == CacheFormat::kBf16) {
      chunks[i] = raw;
    } else if constexpr (kFormat == CacheFormat::kIndexFp8) {
      chunks[2 * i] = WidenFp8({raw.x, raw.y});
      chunks[2 * i + 1] = WidenFp8({raw.z, raw.w});
    } else {
      const uint32_t scale_code = reinterpret_cast<const uint8_t*>(tile.scales + key)[t];
      chunks[0] = WidenFp4(raw.x, scale_code);
      chunks[1] = WidenFp4(raw.y, scale_code);
      chunks[2] = WidenFp4(raw.z, scale_code);
      chunks[3] = WidenFp4(raw.w, scale_code);
    }
  }
}

// Returns the score of key 8t + g in lane 4g + t. A key that was never written spoils only its own.
template <CacheFormat kFormat>
__device__ float ScoreTile(const Query& query, int heads, KeyAddress tile) {
  const int g = LaneIndex() / 4;
  const int t = LaneIndex() % 4;
  const float scale =
      kFormat == CacheFormat::kIndexFp8 ? __uint_as_float(tile.scales[8 * t + g]) : 1;
  uint4 keys[4][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) LoadKey<kFormat>(tile, 8 * i + g, keys[i]);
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
  return scale * SumAndScatter(sums);
}

// Scores entries `begin` to `end` of a row. Keys are sent for one tile ahead, and their page is
// looked up two ahead.
template <CacheFormat kFormat>
__device__ void ScoreRange(const Batch& batch, const SelectEntriesArgs& args, const Scores& scores,
                           int row, int slot, int position, int begin, int end) {
  __shared__ Query query;
  const int visible = args.keys.VisibleEntries(position);
  const int32_t* pages = batch.page_table.Row<int32_t>(slot);
  end = min(end, visible);
  const auto locate = [&](int entry) {
    return LocateKey(args.keys, pages, entry < end ? entry : begin);
  };
  int entry = begin + WaveIndex() * kTileKeys;
  KeyAddress tile = locate(entry);
  KeyAddress next = locate(entry + kRoundKeys);
  PrefetchTile<kFormat>(tile);
  const IndexRotation rotation(args.rope_kind, TurnOf(args.rope, position, LaneIndex()));
  AwaitInputs();
  __syncthreads();  // Other waves may still be using the previous row's query.
  PrepareQuery<kFormat>(args, row, rotation, query);
  __syncthreads();
  for (; entry < end; entry += kRoundKeys) {
    PrefetchTile<kFormat>(next);
    const KeyAddress after_next = locate(entry + 2 * kRoundKeys);
    const float score = ScoreTile<kFormat>(query, args.weights.cols, tile);
    scores.Store(row, entry + LaneIndex() % 4 * 8 + LaneIndex() / 4, score, visible);
    tile = next;
    next = after_next;
  }
}

template <CacheFormat kFormat>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    PagedScoresKernel(Batch batch, SelectEntriesArgs args, Scores scores) {
  AdmitNextKernel();
  const auto rounds_at = [&](int position) {
    const int visible = args.keys.VisibleEntries(position);
    return visible > args.selection.cols ? CeilDiv(visible, kRoundKeys) : 0;
  };
  int total = 0;
  for (int row = LaneIndex(); row < batch.num_tokens; row += kWaveSize) {
    total += rounds_at(LoadSettled(batch.positions + row));
  }
  total = WaveSum(total);
  const int share = CeilDiv(total, gridDim.x);
  const int begin = blockIdx.x * share;
  const int end = min(begin + share, total);
  if (begin >= end) {
    // Idle blocks give up their registers at once. One that waits keeps the kernels in order.
    if (blockIdx.x == 0) AwaitInputs();
    return;
  }

  // Every wave finds the same rows, looking at one row per lane.
  for (int first_row = 0, passed = 0; passed < end; first_row += kWaveSize) {
    const int row = first_row + LaneIndex();
    const int slot = row < batch.num_tokens ? LoadSettled(batch.slots + row) : 0;
    const int position = row < batch.num_tokens ? LoadSettled(batch.positions + row) : -1;
    const int rounds = rounds_at(position);
    const int row_end = passed + WavePrefixSum(rounds);
    const int row_begin = row_end - rounds;
    uint32_t lanes = __ballot_sync(kAllLanes, max(begin, row_begin) < min(end, row_end));
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const auto of_row = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
      ScoreRange<kFormat>(batch, args, scores, first_row + lane, of_row(slot), of_row(position),
                          of_row(max(begin - row_begin, 0)) * kRoundKeys,
                          of_row(min(end - row_begin, rounds)) * kRoundKeys);
    }
    passed = __shfl_sync(kAllLanes, row_end, kWaveSize - 1);
  }
}

}  // namespace

void ScorePagedKeys(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                    const Scores& scores) {
  auto* kernel = PagedScoresKernel<CacheFormat::kBf16>;
  if (args.keys.format == CacheFormat::kIndexFp8)
    kernel = PagedScoresKernel<CacheFormat::kIndexFp8>;
  if (args.keys.format == CacheFormat::kIndexFp4)
    kernel = PagedScoresKernel<CacheFormat::kIndexFp4>;
  const int64_t most_rounds = batch.num_tokens * scores.stride / kRoundKeys;
  const int blocks = std::min<int64_t>(most_rounds, kBlocksPerSm * stream.num_sms());
  stream.Launch(kernel, {.grid = dim3(blocks), .block = kThreads, .stage = OpStage::kScores}, batch,
                args, scores);
}

}  // namespace hadal::gpu
