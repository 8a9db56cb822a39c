// Chooses each token's experts and sorts the rows by expert; afterwards, sums the experts' outputs.
#include "backend/gpu/core/device.cuh"
#include "backend/gpu/gemm/routing.h"
#include "backend/gpu/offload/hand_over.cuh"

namespace hadal::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxExperts = kMaxRoutedExperts + kMaxExpertsPerToken;

// Integers in the order of the floats. The two lowest are left for experts out of the running.
constexpr uint32_t kTaken = 0;
constexpr uint32_t kOutsideGroups = 1;

__device__ uint32_t Rank(float key) {
  const uint32_t bits = __float_as_uint(key + 0.0F);  // -0 becomes +0.
  return max(bits >> 31 ? ~bits : bits | 0x80000000U, kOutsideGroups + 1);
}

// A lane holds experts lane, lane + kWarpSize and so on.
template <int kPerLane>
__device__ void Score(RouterScore kind, int experts, float (&values)[kPerLane]) {
  if (kind == RouterScore::kSoftmax) {
    float largest = -kInfinity;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize + LaneIndex() >= experts) values[i] = -kInfinity;
      largest = fmaxf(largest, values[i]);
    }
    largest = WarpMax(largest);
    float total = 0;
#pragma unroll
    for (float& value : values) total += value = __expf(value - largest);
    total = WarpSum(total);
#pragma unroll
    for (float& value : values) value = __fdividef(value, total);
  } else if (kind == RouterScore::kSigmoid) {
#pragma unroll
    for (float& value : values) value = __fdividef(1, 1 + __expf(-value));
  } else {
#pragma unroll
    for (float& value : values) value = __fsqrt_rn(value > 20 ? value : log1pf(__expf(value)));
  }
}

// A bit for each group that is kept. Several lanes share a group's keys.
__device__ uint32_t ChooseGroups(const Router& router, const float* keys, int group_size) {
  const int lanes = kWarpSize >> (32 - __clz(router.n_group - 1));
  const int group = LaneIndex() / lanes;
  float best = -kInfinity;
  float second = -kInfinity;
  for (int i = LaneIndex() % lanes; group < router.n_group && i < group_size; i += lanes) {
    const float key = keys[group * group_size + i];
    second = fmaxf(second, fminf(best, key));
    best = fmaxf(best, key);
  }
  for (int step = lanes / 2; step > 0; step /= 2) {
    const float other_best = __shfl_xor_sync(kAllLanes, best, step);
    second =
        fmaxf(fmaxf(second, __shfl_xor_sync(kAllLanes, second, step)), fminf(best, other_best));
    best = fmaxf(best, other_best);
  }
  const uint32_t rank = Rank(router.group_rank == GroupRank::kBestKey ? best : best + second);
  int ahead = 0;
  for (int other = 0; other < router.n_group; ++other) {
    const uint32_t other_rank = __shfl_sync(kAllLanes, rank, other * lanes);
    ahead += other_rank > rank || (other_rank == rank && other < group);
  }
  return __reduce_or_sync(kAllLanes,
                          group < router.n_group && ahead < router.topk_group ? 1U << group : 0);
}

// Lane j returns the j-th best expert.
template <int kPerLane>
__device__ int ChooseExperts(const Router& router, const float (&keys)[kPerLane],
                             float* shared_keys) {
  const int experts = router.gate.shape.rows;
  uint32_t ranks[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    ranks[i] = i * kWarpSize + LaneIndex() < experts ? Rank(keys[i]) : kTaken;
  if (router.topk_group < router.n_group) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) shared_keys[i * kWarpSize + LaneIndex()] = keys[i];
    __syncwarp();
    const int group_size = experts / router.n_group;
    const uint32_t kept = ChooseGroups(router, shared_keys, group_size);
    const float inverse = 1.0F / group_size;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int group = (i * kWarpSize + LaneIndex() + 0.5F) * inverse;
      if ((kept >> (group & 31) & 1) == 0) ranks[i] = min(ranks[i], kOutsideGroups);
    }
  }
  int mine = 0;
  for (int choice = 0; choice < router.top_k; ++choice) {
    uint32_t best = kTaken;
#pragma unroll
    for (const uint32_t rank : ranks) best = max(best, rank);
    best = __reduce_max_sync(kAllLanes, best);
    int expert = INT32_MAX;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) {
      if (ranks[i] == best) expert = i * kWarpSize + LaneIndex();
    }
    expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (expert == i * kWarpSize + LaneIndex()) ranks[i] = kTaken;
    }
    if (LaneIndex() == choice) mine = expert;
  }
  return mine;
}

// The scores of experts first + lane, first + lane + kWarpSize and so on.
template <int kCount>
__device__ void ScoreExperts(const RoutingArgs& args, int token, int first,
                             float (&scores)[kCount]) {
  const int experts = args.router.gate.shape.rows;
  // Fixed bounds, so that all loads are in flight together.
  float parts[kMaxRouterParts][kCount];
#pragma unroll
  for (int part = 0; part < kMaxRouterParts; ++part) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int col = first + i * kWarpSize + LaneIndex();
      const bool present = col < experts && part * experts < args.logits.cols;
      parts[part][i] = present ? args.logits.Row<float>(token)[part * experts + col] : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] = 0;
#pragma unroll
    for (const auto& part : parts) scores[i] += part[i];
  }
  Score(args.router.score, experts, scores);
}

// Routes one token with one warp, and lane j returns the group of slot j. With `whole_block`, all
// warps call this for the same token and share out the scores, and the first goes on. `live` is
// as in AwaitInputsAndRun().
template <int kPerLane>
__device__ int RouteToken(const RoutingArgs& args, int token, const float (&bias)[kPerLane],
                          bool whole_block, bool live) {
  __shared__ float warp_scores[kWarps][kPerLane * kWarpSize];
  __shared__ float warp_keys[kWarps][kPerLane * kWarpSize];
  const Router& router = args.router;
  const int lane = LaneIndex();
  const bool chooses = lane < router.top_k;
  const bool idle = args.idle_rows != nullptr && args.idle_rows[token] != 0;
  int expert = 0;
  if (live && router.hash_table != nullptr && chooses) {
    expert = router.hash_table[int64_t{args.tokens[token]} * router.top_k + lane];
  }

  float* scores = warp_scores[whole_block ? 0 : WarpIndex()];
  float values[kPerLane];
  if (kPerLane >= kWarps && whole_block) {
    constexpr int kCount = CeilDiv(kPerLane, kWarps);
    const int first = WarpIndex() * kCount * kWarpSize;
    float some[kCount];
    ScoreExperts(args, token, first, some);
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[first + i * kWarpSize + lane] = some[i];
    __syncthreads();
    if (WarpIndex() > 0) return 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = scores[i * kWarpSize + lane];
  } else {
    ScoreExperts(args, token, 0, values);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) scores[i * kWarpSize + lane] = values[i];
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) values[i] += bias[i];
  if (router.hash_table == nullptr) expert = ChooseExperts(router, values, warp_keys[WarpIndex()]);
  __syncwarp();

  float weight = chooses ? scores[expert] : 0;
  if (router.normalize) weight = __fdividef(weight, WarpSum(weight) + 1e-20F);
  if (live && chooses && args.expert_ids != nullptr)
    args.expert_ids[token * router.top_k + lane] = expert;
  if (live && chooses && args.expert_counts != nullptr) atomicAdd(args.expert_counts + expert, 1);
  if (!chooses) expert = args.first_fused_group + lane - router.top_k;
  if (chooses && args.expert_groups != nullptr) expert = args.expert_groups[expert];
  if (chooses && idle) expert = kElsewhere;
  if (expert == kElsewhere) weight = 0;
  if (live && lane < args.slots) {
    args.pair_experts[token * args.slots + lane] = expert;
    args.pair_weights[token * args.slots + lane] = chooses ? weight * router.scale : 1;
  }
  return expert;
}

// A counting sort by one block. The order within an expert varies from run to run, which changes
// no result.
__device__ void SortPairs(const RoutingArgs& args) {
  constexpr int kPerThread = CeilDiv(kMaxExperts, kThreads);
  __shared__ int cursors[kPerThread * kThreads];
  __shared__ int2 warp_totals[kWarps];
  const int pairs = args.logits.rows * args.slots;
  for (int i = threadIdx.x; i < kPerThread * kThreads; i += kThreads) cursors[i] = 0;
  __syncthreads();
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
    const int expert = __ldcg(args.pair_experts + pair);
    if (expert != kElsewhere) atomicAdd(&cursors[expert], 1);
  }
  __syncthreads();

  // Prefix sums of rows (x) and tiles (y).
  int* counts = cursors + threadIdx.x * kPerThread;
  int2 own = {};
  for (int i = 0; i < kPerThread; ++i)
    own = {own.x + counts[i], own.y + CeilDiv(counts[i], args.tile_capacity)};
  int2 through = own;
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int2 below = {__shfl_up_sync(kAllLanes, through.x, step),
                        __shfl_up_sync(kAllLanes, through.y, step)};
    if (LaneIndex() >= step) through = {through.x + below.x, through.y + below.y};
  }
  if (LaneIndex() == kWarpSize - 1) warp_totals[WarpIndex()] = through;
  __syncthreads();
  int2 next = {through.x - own.x, through.y - own.y};
  int used_tiles = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < WarpIndex()) next = {next.x + warp_totals[warp].x, next.y + warp_totals[warp].y};
    used_tiles += warp_totals[warp].y;
  }

  for (int i = 0; i < kPerThread; ++i) {
    const int count = counts[i];
    const int expert = threadIdx.x * kPerThread + i;
    for (int done = 0; done < count; done += args.tile_capacity) {
      args.tiles[next.y++] = {expert, next.x + done, min(args.tile_capacity, count - done)};
    }
    counts[i] = next.x;
    next.x += count;
  }
  for (int tile = used_tiles + threadIdx.x; tile < args.num_tiles; tile += kThreads)
    args.tiles[tile] = {};
  __syncthreads();

  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x; first < pairs; first += kAtOnce * kThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      experts[i] = __ldcg(args.pair_experts + min(first + i * kThreads, pairs - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = first + i * kThreads;
      if (pair >= pairs) break;
      if (experts[i] == kElsewhere) {
        args.pair_rows[pair] = 0;
        continue;
      }
      const int row = atomicAdd(&cursors[experts[i]], 1);
      args.pair_rows[pair] = row;
      args.row_tokens[row] = pair / args.slots;
    }
  }
}

// One warp for each token; the last block to finish sorts. Bound by latency.
template <int kPerLane, bool kStored, bool kImages>
__global__ void __launch_bounds__(kThreads)
    RouteKernel(const __grid_constant__ RoutingArgs args, int32_t* counter, bool rehearses) {
  float bias[kPerLane];
  const auto load_bias = [&](const float* values) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int expert = i * kWarpSize + LaneIndex();
      bias[i] = values != nullptr && expert < args.router.gate.shape.rows ? values[expert] : 0;
    }
  };
  load_bias(args.router.bias);
  AdmitNextKernel();
  const bool alone = args.logits.rows == 1;
  const bool whole_block =
      alone && kPerLane >= kWarps && args.router.score != RouterScore::kSoftmax;
  const int token = whole_block ? 0 : blockIdx.x * kWarps + WarpIndex();
  int expert = 0;
  AwaitInputsAndRun(!kStored && rehearses, [&](bool live) {
    if (token >= args.logits.rows) return;
    if (kImages && live && args.tokens[token] == kImageToken) load_bias(args.image_bias);
    if (whole_block) __syncthreads();  // The first warp may still be reading the last scores.
    expert = RouteToken(args, token, bias, whole_block, live);
  });
  // One token needs no sorting: each pair is a tile.
  __shared__ ExpertTile own_tiles[kWarpSize];
  const bool has_tile = alone && threadIdx.x < args.slots;
  if (const int slot = threadIdx.x; has_tile) {
    own_tiles[slot] = expert == kElsewhere ? ExpertTile{} : ExpertTile{expert, slot, 1};
    args.pair_rows[slot] = slot;
    args.row_tokens[slot] = 0;
  }
  if (!alone) {
    if (gridDim.x > 1 && !ArrivesLast(counter, gridDim.x)) return;
    SortPairs(args);
  }
  if constexpr (kStored) {
    __syncthreads();  // Other threads wrote the tiles.
    HandOverTiles(args.hand_over, alone ? own_tiles : args.tiles, args.num_tiles, args.row_tokens);
  }
  if (has_tile) args.tiles[threadIdx.x] = own_tiles[threadIdx.x];  // No other thread changed it.
}

template <bool kStored>
auto RouteKernelFor(const RoutingArgs& args) {
  static_assert(kMaxRoutedExperts == 16 * kWarpSize);
  const int per_lane = CeilDiv(args.router.gate.shape.rows, kWarpSize);
  if (args.image_bias != nullptr) return RouteKernel<16, kStored, true>;
  return per_lane <= 2   ? RouteKernel<2, kStored, false>
         : per_lane <= 8 ? RouteKernel<8, kStored, false>
                         : RouteKernel<16, kStored, false>;
}

// One thread for eight columns of a token. Bound by memory, or by latency for few tokens.
template <bool kWithCpu>
__device__ void CombineColumns(const CombineArgs& args, bool live) {
  const int token = blockIdx.x;
  const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  const int32_t* rows = args.pair_rows + token * args.slots;
  const bool has_cpu_rows = kWithCpu && AwaitCpuRows(args.hand_over, token, rows, args.slots);
  if (col >= args.out.cols) return;
  float sums[8] = {};
  const auto add = [&](uint4 packed, float weight) {
    float values[8];
    Unpack8(packed, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += weight * values[i];
  };
  const auto load = [col](const Tensor& tensor, int row, int offset) {
    return *reinterpret_cast<const uint4*>(tensor.Row<Bf16>(row) + offset + col);
  };
  const uint4 residual = args.accumulate ? load(args.out, token, 0) : uint4{};
  const uint4 first_shared = args.shared.absent() ? uint4{} : load(args.shared, token, 0);
  constexpr int kAtOnce = 9;
  for (int first = 0; first < args.slots; first += kAtOnce) {
    uint4 outputs[kAtOnce];
    uint4 cpu_outputs[kAtOnce];
    float weights[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = token * args.slots + first + i;
      const bool present = first + i < args.slots;
      weights[i] = present ? args.pair_weights[pair] : 0;
      // A single token's pairs are already in order, which saves a dependent load.
      outputs[i] =
          present ? load(args.routed, gridDim.x == 1 ? pair : args.pair_rows[pair], 0) : uint4{};
      cpu_outputs[i] =
          has_cpu_rows && present ? LoadCpuRow(args.hand_over, rows[first + i], col) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (weights[i] == 0) continue;  // The row may hold any bits.
      const RowSource source =
          has_cpu_rows ? args.hand_over.row_sources[rows[first + i]] : RowSource::kGpu;
      if (source != RowSource::kCpu) add(outputs[i], weights[i]);
      if (source != RowSource::kGpu) add(cpu_outputs[i], weights[i]);
    }
  }
  add(first_shared, 1);
  for (int offset = args.out.cols; offset < args.shared.cols; offset += args.out.cols) {
    add(load(args.shared, token, offset), 1);
  }
  add(residual, 1);
  if (live) Store8(args.out.Row<Bf16>(token) + col, sums);
}

// Only a single token may be rehearsed, since then no row's number is loaded.
template <bool kWithCpu>
__global__ void CombineKernel(const __grid_constant__ CombineArgs args, bool rehearses) {
  AdmitNextKernel();
  AwaitInputsAndRun(!kWithCpu && rehearses,
                    [&](bool live) { CombineColumns<kWithCpu>(args, live); });
}

}  // namespace

void Route(Stream& stream, const RoutingArgs& args) {
  const auto kernel =
      args.hand_over.absent() ? RouteKernelFor<false>(args) : RouteKernelFor<true>(args);
  stream.Launch(kernel,
                {.grid = dim3(CeilDiv(args.logits.rows, kWarps)),
                 .block = kThreads,
                 .shared_bytes = args.hand_over.SharedBytes(args.num_tiles)},
                args, stream.counters(), stream.early_launch() && args.logits.rows <= kWarps);
}

void Combine(Stream& stream, const CombineArgs& args) {
  constexpr int kBlock = 128;
  stream.Launch(args.hand_over.posts() ? CombineKernel<true> : CombineKernel<false>,
                {.grid = dim3(args.out.rows, CeilDiv(args.out.cols, kBlock * 8)), .block = kBlock},
                args, stream.early_launch() && args.out.rows == 1);
}

}  // namespace hadal::gpu
