// Hopper's scorer for paged_scores.cuh, on the FP8 tensor cores. Keys go to them from registers:
// E4M3 as it was loaded, and E2M1 scaled as in prefill_scores.cu.
#include "backend/gpu/core/sm90_copies.cuh"
#include "backend/gpu/indexer/paged_scores.cuh"
#include "backend/gpu/indexer/sm90/kernels.h"

namespace hadal::gpu::sm90 {
namespace {

using paged_scores::TileKeys;

// Sixteen keys for each warp, as the A operands of four steps.
using KeyOperands = uint32_t[4][4];

__device__ void MultiplyByHeads(float (&d)[kMaxIndexHeads / 2], KeyOperands& keys, uint64_t heads) {
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(keys[i / 4][i % 4])::"memory");
  BeginWgmma();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const uint32_t(&a)[4] = keys[step];
    asm volatile(HADAL_WGMMA("m64n64k32.f32.e4m3.e4m3", "%32", HADAL_FIRST30 ",%30,%31",
                             "{%33,%34,%35,%36}, %37, p, 1, 1")
                 : HADAL_D32(0)
                 : "r"(step), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(heads + 2 * step));
  }
  CommitWgmma();
  AwaitWgmma<0>();
  PinRegisters(d);
}

template <CacheFormat kKeyLayout>
struct Fp8Scorer {
  static constexpr CacheFormat kLayout = kKeyLayout;
  static constexpr bool kFp4 = kLayout == CacheFormat::kIndexFp4;

  struct Query {
    uint32_t words[kMaxIndexHeads][kIndexDim / 4];  // A SwizzledOperand.
    float weights[kMaxIndexHeads];
  };

  // Each eight values of a key are one step's two words in one lane. The query follows that order.
  __device__ static void StoreHead(Query& query, int head, IndexVector q, float weight) {
    if (kFp4) q.Scale(PowerOfTwo(q.RoundToFp4()));
    float scale;
    uint2 bytes = q.PackFp8(scale);
    if (kFp4) bytes = {PickBytes(bytes.x, bytes.y, 0x6420), PickBytes(bytes.x, bytes.y, 0x7531)};
    const int t = kFp4 ? IndexLane() / 4 : IndexLane() / 2 % 4;
    const int step = kFp4 ? IndexLane() % 4 : IndexLane() / 8 * 2 + IndexLane() % 2;
    query.words[head][4 * (2 * step ^ head % 8) + t] = bytes.x;
    query.words[head][4 * ((2 * step + 1) ^ head % 8) + t] = bytes.y;
    if (IndexLane() == 0) query.weights[head] = weight * scale;
  }

  __device__ static void PrefetchKeys(KeyAddress tile) {
    if (LaneIndex() == 0) {
      PrefetchBulk(tile.values, paged_scores::kTileKeys * KeyValueBytes(kLayout));
      PrefetchBulk(tile.scales, paged_scores::kTileKeys * sizeof(*tile.scales));
    }
    __syncwarp();
  }

  __device__ static void PublishQuery() {
    FenceAsyncProxy();
    __syncthreads();
  }

  // Puts one of the lane's keys into its row of `operands`. Returns what its score lacks.
  __device__ static float Arrange(const TileKeys<kLayout>& tile, int key, KeyOperands& operands) {
    const auto put = [&](int step, uint32_t first, uint32_t second) {
      operands[step][key % 2] = first;
      operands[step][key % 2 + 2] = second;
    };
    if constexpr (!kFp4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        put(2 * i, tile.raw[key][i].x, tile.raw[key][i].y);
        put(2 * i + 1, tile.raw[key][i].z, tile.raw[key][i].w);
      }
      return 1;
    } else {
      const uint32_t codes = tile.scale_codes[key];
      const uint32_t top =
          max(max(codes & 0xff, codes >> 8 & 0xff), max(codes >> 16 & 0xff, codes >> 24));
      // In the group with the largest scale, 6 becomes 384.
      const float one = PowerOfTwo(127 + 6 - min(top - tile.OwnScaleCode(key), 127U));
      const uint32_t low = PackE4m3(0, 0.5F * one, one, 1.5F * one);
      const uint32_t high = PackE4m3(2 * one, 3 * one, 4 * one, 6 * one);
      const auto widen = [&](int step, uint32_t word) {
        const uint32_t sizes = word & 0x77777777U;
        const uint32_t signs = word >> 3 & 0x11111111U;
        put(step, PickBytes(low, high, sizes) | PickBytes(0x8000, 0, signs),
            PickBytes(low, high, sizes >> 16) | PickBytes(0x8000, 0, signs >> 16));
      };
      const uint4 words = tile.raw[key][0];
      widen(0, words.x), widen(1, words.y), widen(2, words.z), widen(3, words.w);
      return PowerOfTwo(top);
    }
  }

  __device__ static float Score(const Query& query, int /*heads*/, const TileKeys<kLayout>& tile) {
    float sums[4] = {};
#pragma unroll
    for (int key = 0; key < 4; key += 2) {
      KeyOperands operands;
      const float scales[2] = {Arrange(tile, key, operands), Arrange(tile, key + 1, operands)};
      float dots[kMaxIndexHeads / 2];
      MultiplyByHeads(dots, operands, SwizzledOperand(query.words));
#pragma unroll
      for (int j = 0; j < kMaxIndexHeads / 8; ++j) {
        const float2 weights =
            reinterpret_cast<const float2*>(query.weights)[4 * j + LaneIndex() % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float dot = dots[4 * j + i];  // x + |x| is twice the ReLU.
          sums[key + i / 2] += (i % 2 == 0 ? weights.x : weights.y) * (dot + fabsf(dot));
        }
      }
      sums[key] *= scales[0];
      sums[key + 1] *= scales[1];
    }
    return tile.scale * SumAndScatter(sums);
  }
};

}  // namespace

void ScorePackedKeys(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                     RoundedQuery* queries, const Scores& scores) {
  using enum CacheFormat;
  using paged_scores::Launch;
  const auto launch =
      args.keys.format == kIndexFp8 ? Launch<Fp8Scorer<kIndexFp8>> : Launch<Fp8Scorer<kIndexFp4>>;
  launch(stream, batch, args, queries, scores);
}

}  // namespace hadal::gpu::sm90
