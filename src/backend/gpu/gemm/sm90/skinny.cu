// FP8 blocks times a few tokens, whose two E4M3 terms keep all the precision of BF16.
//
// Work split: the weights are the 64-row operand and the tokens the narrow one. A cluster takes a
// strip for each consumer warp, and its blocks divide the units. Each then sends its sums to the
// block that owns the token. One more warp fetches, and fills the stages with weights before it
// waits for the kernel ahead. In a gated product the second half of the strips is from `up`.
//
// Speed: bound by reading weights, which no thread has to touch.

#include <algorithm>

#include "backend/gpu/core/sm90_cluster.cuh"
#include "backend/gpu/core/sm90_copies.cuh"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/tile.cuh"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kUnitBytes = UnitBytes(Element::kE4m3);
constexpr int kMaxSplits = 8;

template <int kTileTokens, int kWarpgroups>
struct Config {
  static constexpr int kTokens = kTileTokens;
  static constexpr int kBlocksPerSm = kWarpgroups == 1 ? 3 : 2;
  static constexpr int kStrips = 4 * kWarpgroups;
  static constexpr int kConsumerThreads = kStrips * kWarpSize;
  static constexpr int kInputBytes = 2 * kTokens * kRowBytes;
  static constexpr int kSumStride = kStrips * kStripRows + 4;  // Padded against bank conflicts.
  static constexpr int kStages =
      ((228 << 10) / kBlocksPerSm - 1024 - 4 * kTokens * kSumStride - sizeof(Barrier)) /
      (kStrips * kUnitBytes + kInputBytes + 4 * kTokens + 2 * sizeof(Barrier));

  struct Shared {
    std::byte weights[kStages][kStrips][kUnitBytes];
    std::byte inputs[kStages][kInputBytes];
    float token_scales[kStages][kTokens];
    // [splits, this block's tokens, rows]. Each four rows are in the order 0, 2, 1, 3.
    float sums[kTokens][kSumStride];
    Barrier full[kStages];
    Barrier empty[kStages];
    Barrier summed;
  };
};

// A block's units, and one of its strips. The grid is [splits, row tiles].
template <typename C>
struct Share {
  __device__ Share(const Gemm& gemm, int index) {
    const int units = gemm.weight.units_per_strip;
    first_unit = units * blockIdx.x / gridDim.x;
    count = units * (blockIdx.x + 1) / gridDim.x - first_unit;
    const int strips = gemm.gated() ? C::kStrips / 2 : C::kStrips;
    const PackedMatrix& matrix = gemm.gated() && index >= strips ? gemm.up : gemm.weight;
    const int strip = blockIdx.y * strips + index % strips;
    weights = matrix.Units(0, strip) + first_unit * kUnitBytes;
    scales = matrix.BlockScales(0, strip) + first_unit;
  }

  int first_unit;
  int count;
  const std::byte* weights;
  const float* scales;
};

template <typename C>
__device__ void Fetch(const Gemm& gemm, const Fp8Input& input, typename C::Shared& shared) {
  constexpr int kScaleBytes = sizeof(shared.token_scales[0]);
  const int lane = LaneIndex();
  const Share<C> share(gemm, lane);
  const uint64_t policy = CachePolicy(true);
  const auto fetch_weights = [&](int unit, int stage) {
    if (lane == 0) {
      shared.full[stage].ArriveExpecting(sizeof(shared.weights[0]) + C::kInputBytes + kScaleBytes);
    }
    if (lane >= C::kStrips) return;
    CopyBulkWith(policy, shared.weights[stage][lane], share.weights + unit * kUnitBytes, kUnitBytes,
                 shared.full[stage]);
  };
  const int ahead = min(share.count, C::kStages);
  for (int unit = 0; unit < ahead; ++unit) fetch_weights(unit, unit);
  AwaitInputs();
  Cursor<C::kStages> cursor;
  for (int unit = 0; unit < share.count; ++unit, cursor.Advance()) {
    const int stage = cursor.stage;
    if (unit >= ahead) {
      shared.empty[stage].Wait(cursor.parity ^ 1);
      fetch_weights(unit, stage);
    }
    if (lane == 0) {
      const std::byte* block = input.Block(0, share.first_unit + unit);
      CopyBulk(shared.inputs[stage], block, C::kInputBytes, shared.full[stage]);
      CopyBulk(shared.token_scales[stage], block + C::kInputBytes, kScaleBytes, shared.full[stage]);
    }
    __syncwarp();
  }
}

// Tokens that are not there spoil only their own sums.
template <typename C>
__device__ void Multiply(const Gemm& gemm, typename C::Shared& shared,
                         float (&sums)[C::kTokens / 2]) {
  const Share<C> share(gemm, WarpIndex());
  const int first_strip = 4 * WarpgroupIndex();
  float terms[C::kTokens] = {};
  float lane_scale = 0;
  Cursor<C::kStages> cursor;
#pragma unroll 1
  for (int unit = 0; unit < share.count; ++unit, cursor.Advance()) {
    if (unit % kWarpSize == 0) lane_scale = share.scales[min(unit + LaneIndex(), share.count - 1)];
    const int stage = cursor.stage;
    shared.full[stage].Wait(cursor.parity);
    StartFp8Unit(terms, shared.weights[stage][first_strip], shared.inputs[stage]);
    const float weight_scale = __shfl_sync(kAllLanes, lane_scale, unit % kWarpSize);
    float factors[C::kTokens / 8][2];
#pragma unroll
    for (int run = 0; run < C::kTokens / 8; ++run) {
      const float2 scales =
          reinterpret_cast<const float2*>(shared.token_scales[stage])[4 * run + LaneIndex() % 4];
      factors[run][0] = scales.x * weight_scale;
      factors[run][1] = scales.y * weight_scale;
    }
    AwaitWgmma<0>();
    PinRegisters(terms);
    __syncwarp();
    if (LaneIndex() == 0) shared.empty[stage].Arrive();
#pragma unroll
    for (int i = 0; i < C::kTokens / 2; ++i) {
      sums[i] += (terms[i] + terms[C::kTokens / 2 + i]) * factors[i / 4][i % 2];
    }
  }
}

// Token t belongs to block t % splits. Returns when this block has the sums of all its tokens.
template <typename C>
__device__ void ExchangeSums(const float (&sums)[C::kTokens / 2], typename C::Shared& shared) {
  const int split_bits = __ffs(gridDim.x) - 1;
#pragma unroll
  for (int i = 0; i < C::kTokens / 4; ++i) {
    const int token = i / 2 * 8 + LaneIndex() % 4 * 2 + i % 2;
    float* target = shared.sums[(blockIdx.x * C::kTokens + token) >> split_bits] +
                    WarpIndex() * kStripRows + LaneIndex() / 4 * 2;
    const float2 pair = {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
    if (split_bits == 0) {
      *reinterpret_cast<float2*>(target) = pair;
    } else {
      SendTo(token & (gridDim.x - 1), target, pair, shared.summed);
    }
  }
  if (split_bits == 0) return SyncNamed(1, C::kConsumerThreads);
  if (threadIdx.x == 0) shared.summed.ArriveExpecting(4 * C::kTokens * C::kStrips * kStripRows);
  shared.summed.Wait(0);
}

template <typename C>
__device__ void StoreOwnTokens(const Gemm& gemm, const typename C::Shared& shared) {
  const int splits = gridDim.x;
  const int own_tokens = C::kTokens / splits;
  const int quads = C::kStrips * kStripRows / (gemm.gated() ? 8 : 4);
  for (int item = threadIdx.x; item < own_tokens * quads; item += C::kConsumerThreads) {
    const int token = item / quads * splits + blockIdx.x;
    const int row = 4 * (blockIdx.y * quads + item % quads);
    if (token >= gemm.x.rows || row >= gemm.weight.rows) continue;
    const auto total = [&](int quad) {
      float4 sum = {};
      for (int split = 0; split < splits; ++split) {
        const float4 part =
            reinterpret_cast<const float4*>(shared.sums[split * own_tokens + item / quads])[quad];
        sum = {sum.x + part.x, sum.y + part.z, sum.z + part.y, sum.w + part.w};
      }
      return sum;
    };
    float4 values = total(item % quads);
    if (gemm.gated()) values = SwiGlu(values, total(quads + item % quads), gemm.swiglu_limit);
    StoreOutputs(gemm, token, 0, row, values);
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kConsumerThreads + kWarpSize, C::kBlocksPerSm)
    SkinnyGemmKernel(const __grid_constant__ Gemm gemm, Fp8Input input) {
  extern __shared__ __align__(1024) std::byte skinny_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(skinny_shared);
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].Init(1);
    shared.empty[threadIdx.x].Init(C::kStrips);
    if (threadIdx.x == 0) shared.summed.Init(1);
    FenceAsyncProxy();
  }
  AdmitNextKernel();
  __syncthreads();
  ArriveInCluster();
  if (WarpgroupIndex() == C::kStrips / 4) {
    Fetch<C>(gemm, input, shared);
    AwaitCluster();
    return;
  }
  float sums[C::kTokens / 2] = {};
  Multiply<C>(gemm, shared, sums);
  AwaitInputs();
  AwaitCluster();
  ExchangeSums<C>(sums, shared);
  StoreOwnTokens<C>(gemm, shared);
}

// Blocks are split until there are about two for each SM, which all run at once.
template <typename C>
void Launch(Stream& stream, const Gemm& gemm, const Fp8Input& input) {
  const int row_tiles = RowTiles(gemm, C::kStrips * kStripRows);
  int splits = 1;
  while (splits < kMaxSplits && 4 * splits <= input.units &&
         2 * splits * row_tiles <= 2 * stream.num_sms()) {
    splits *= 2;
  }
  stream.Launch(SkinnyGemmKernel<C>,
                {.grid = dim3(splits, row_tiles),
                 .block = C::kConsumerThreads + kWarpSize,
                 .shared_bytes = sizeof(typename C::Shared),
                 .cluster = dim3(splits),
                 .stage = gemm.stage()},
                gemm, input);
}

// Taller blocks read the tokens less often, but would need the largest clusters, which do not all
// find room at once, to fill the chip from few rows.
template <int kTokens>
void LaunchFor(Stream& stream, const Gemm& gemm, const Fp8Input& input) {
  const bool tall = RowTiles(gemm, 128) * kMaxSplits > 2 * stream.num_sms();
  (tall ? Launch<Config<kTokens, 2>> : Launch<Config<kTokens, 1>>)(stream, gemm, input);
}

}  // namespace

void SkinnyGemm(Stream& stream, const Gemm& gemm, const Fp8Input& input) {
  if (input.tile_tokens == 8) return LaunchFor<8>(stream, gemm, input);
  if (input.tile_tokens == 16) return LaunchFor<16>(stream, gemm, input);
  LaunchFor<32>(stream, gemm, input);
}

}  // namespace hadal::gpu::sm90
