// The portable scorer of paged_scores.cuh. Rounded queries and keys are exact in BF16.
#include "backend/gpu/indexer/paged_scores.cuh"

namespace hadal::gpu {
namespace {

using paged_scores::TileKeys;

// A vector is 16 chunks of eight values. A lane has four of each key, and the query is laid out to
// match.
template <CacheFormat kKeyLayout>
struct Bf16Scorer {
  static constexpr CacheFormat kLayout = kKeyLayout;

  struct Query {
    uint4 chunks[kMaxIndexHeads / 8][4][32];  // [head / 8][a lane's chunk][4 * (head % 8) + t]
    float weights[kMaxIndexHeads];
  };

  __device__ static uint4 Round(IndexVector& q, float& weight) {
    if constexpr (kLayout == CacheFormat::kIndexFp8) {
      float scale;
      const uint2 bytes = q.PackFp8(scale);
      weight *= scale;
      return WidenFp8(bytes);
    } else {
      if constexpr (kLayout == CacheFormat::kIndexFp4) q.Scale(PowerOfTwo(q.RoundToFp4()));
      return Pack8(q.values);
    }
  }

  __device__ static void StoreHead(Query& query, int head, IndexVector q, float weight) {
    constexpr int kRun = 4 / TileKeys<kLayout>::kLoads;  // The chunks in 16 bytes of a key.
    const int t = IndexLane() / kRun % 4;
    const int chunk = IndexLane() / (4 * kRun) * kRun + IndexLane() % kRun;
    query.chunks[head / 8][chunk][4 * (head % 8) + t] = Round(q, weight);
    if (IndexLane() == 0) query.weights[head] = weight;
  }

  __device__ static void PublishQuery() { __syncthreads(); }

  // The lane's four chunks of a key, as BF16.
  __device__ static void Widen(const TileKeys<kLayout>& tile, int key, uint4 (&chunks)[4]) {
#pragma unroll
    for (int i = 0; i < TileKeys<kLayout>::kLoads; ++i) {
      const uint4 words = tile.raw[key][i];
      if constexpr (kLayout == CacheFormat::kBf16) {
        chunks[i] = words;
      } else if constexpr (kLayout == CacheFormat::kIndexFp8) {
        chunks[2 * i] = WidenFp8({words.x, words.y});
        chunks[2 * i + 1] = WidenFp8({words.z, words.w});
      } else {
        const uint32_t code = tile.OwnScaleCode(key);
        chunks[0] = WidenFp4(words.x, code);
        chunks[1] = WidenFp4(words.y, code);
        chunks[2] = WidenFp4(words.z, code);
        chunks[3] = WidenFp4(words.w, code);
      }
    }
  }

  __device__ static float Score(const Query& query, int heads, const TileKeys<kLayout>& tile) {
    const int t = LaneIndex() % 4;
    uint4 keys[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) Widen(tile, i, keys[i]);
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
};

}  // namespace

// Keys in kKeyFp4 lie as those in kIndexFp4 do.
void ScorePagedKeys(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                    RoundedQuery* queries, const Scores& scores) {
  using enum CacheFormat;
  using paged_scores::Launch;
  if (const auto tuned = stream.chip().score_packed_keys;
      tuned != nullptr && args.keys.format != kBf16) {
    return tuned(stream, batch, args, queries, scores);
  }
  const auto launch = args.keys.format == kBf16       ? Launch<Bf16Scorer<kBf16>>
                      : args.keys.format == kIndexFp8 ? Launch<Bf16Scorer<kIndexFp8>>
                                                      : Launch<Bf16Scorer<kIndexFp4>>;
  launch(stream, batch, args, queries, scores);
}

}  // namespace hadal::gpu
