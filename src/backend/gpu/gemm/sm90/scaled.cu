// FP8 blocks times many tokens.
//
// Work split: persistent pairs of blocks walk the tiles (tile.cuh). The two take either the same
// weights or the same tokens, and each fetches half of what they share for both. Two warps fetch
// weights, without waiting for the kernel ahead, and one tokens. Each unit has its own scales,
// so a consumer sums its products apart and then scales them, while the other has the tensor cores.
//
// Where there are few tiles, the two take the same one and half of its columns each.
//
// Speed: bound by the tensor cores. Without the sharing, L2 could not feed them.

#include <algorithm>

#include "backend/gpu/gemm/sm90/scaled_stages.cuh"

namespace hadal::gpu::sm90 {

HADAL_DEFINE_WGMMA(192,
                   HADAL_FIRST60 HADAL_TENS(6) HADAL_TENS(7)
                       HADAL_TENS(8) ",%90,%91,%92,%93,%94,%95",
                   "%96", "%97", "%98", "%99", "%100", "%101", "%102", HADAL_D32(0), HADAL_D32(32),
                   HADAL_D32(64))

namespace scaled {
namespace {

// Whether Barrier::Wait() would return at once, for the whole warp.
__device__ bool HasEnded(const Barrier& barrier, uint32_t parity) {
  uint32_t ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
      "p; }"
      : "=r"(ended)
      : "r"(barrier.address()), "r"(parity)
      : "memory");
  return __all_sync(kAllLanes, ended);
}

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Params& params, typename C::Shared& shared)
      : params_(params), gemm_(params.gemm), shared_(shared), warpgroup_(WarpgroupIndex()) {}

  __device__ void Run() {
    if (warpgroup_ == 1) PassTurn();
    AwaitBeside(params_.overlap);
    ForEachWork(params_, [&](const Work& work) {
      const Tile& tile = work.tile;
      if (warpgroup_ * kWarpgroupTokens >= tile.tokens) return Idle();
      float sums[C::kN / 2] = {};
      const bool takes_turns = tile.tokens > kWarpgroupTokens;
      if (kTilePasses > 1 && !gemm_.gated() &&
          tile.row_tile * C::kN + C::kPassRows >= gemm_.weight.rows) {
        Multiply<1>(sums, takes_turns);
      } else {
        Multiply<kTilePasses>(sums, takes_turns);
      }
      int omitted_half = -1;
      if constexpr (C::kSplits) {
        if (params_.pairing == Pairing::kUnits) {
          Rank() == 0 ? JoinSums<0>(tile, sums) : JoinSums<1>(tile, sums);
          omitted_half = 1 - Rank();
        }
      }
      if constexpr (C::kBoxes > 0) {
        if (params_.boxed && (Uniform(WarpIndex()) + 1) * kBoxTokens <= tile.tokens) {
          return gemm_.gated() ? StoreBoxes<true>(tile, sums) : StoreBoxes<false>(tile, sums);
        }
      }
      StoreTile<false, true>(gemm_, tile, sums, omitted_half);
    });
    if (warpgroup_ == 0) AwaitTurn();
    AwaitStoreSources<0>();
    AwaitOthers();
  }

  // For one plain product whose outputs all leave in boxes, which end at the last token. A tile's
  // sums are stored while the first products of the next one run.
  __device__ void RunOverlapped() {
    AwaitBeside(params_.overlap);
    float sums[C::kN / 2] = {};
    unstored_.row_tile = params_.row_tiles;
    ForEachWork(params_, [&](const Work& work) {
      if (work.tile.tokens == 0) return Idle();
      const int row_tile = Uniform(work.tile.row_tile);
      in_odd_tile_ = row_tile % 2 == 1;
      if (kTilePasses == 1 || row_tile * C::kN + C::kPassRows >= gemm_.weight.rows) {
        MultiplyWide<1, false, true>(sums, params_.input.units);
      } else {
        MultiplyWide<kTilePasses, false, true>(sums, params_.input.units);
      }
      unstored_.first_token = Uniform(work.tile.first_token);
      unstored_.row_tile = row_tile;
    });
    StoreBoxes<false, true>(unstored_, sums);
    AwaitStoreSources<0>();
    AwaitOthers();
  }

 private:
  static constexpr int kTilePasses = C::kN / C::kPassRows;
  static constexpr int kParts = C::kN == kThirdsWidth ? 3 : 2;  // Each has one scale in a unit.

  // Either block may write to the stage next.
  __device__ void Release(int stage) {
    __syncwarp();
    if (LaneIndex() < 2) ArriveIn(LaneIndex(), shared_.empty[stage]);
  }

  __device__ int AwaitStage() {
    const int stage = cursor_.stage;
    shared_.full[stage].Wait(cursor_.parity);
    cursor_.Advance();
    return stage;
  }

  __device__ void Idle() {
    for (int unit = params_.first_unit(); unit < params_.end_unit(); ++unit) Release(AwaitStage());
  }

  // Left alone the warpgroups fall into step, and the tensor cores rest while both scale.
  template <int kPasses>
  __device__ void Multiply(float (&sums)[C::kN / 2], bool takes_turns) {
    int units = params_.end_unit() - params_.first_unit();
    if constexpr (C::kN >= kFp8BlockSize) {
      takes_turns ? MultiplyWide<kPasses, true>(sums, units)
                  : MultiplyWide<kPasses, false>(sums, units);
    } else {  // Two at once, to wait less often.
#pragma unroll 1
      for (; units >= 2; units -= 2) MultiplyNarrow<2>(sums, takes_turns);
      if (units > 0) MultiplyNarrow<1>(sums, takes_turns);
    }
  }
  __device__ void AwaitTurn() const { SyncNamed(1 + warpgroup_, kTileConsumerThreads); }
  __device__ void PassTurn() const { ArriveNamed(2 - warpgroup_, kTileConsumerThreads); }

  // While the other warpgroup has the tensor cores, there is time for little but the scaling. So
  // the next stage is looked up while this one's last products run. With kOverlaps it is also
  // awaited then, `sums` still are those of `unstored_`, and the first unit replaces them.
  template <int kPasses, bool kTurns, bool kOverlaps = false>
  __device__ void MultiplyWide(float (&sums)[C::kN / 2], int units) {
    constexpr int kCount = C::kPassRows / 2;
    uint32_t inputs, weights;
    bool ready;
    const auto look_up = [&] {
      inputs = SwizzledOperand(Inputs(cursor_.stage));
      weights = SwizzledOperand(shared_.weights(cursor_.stage));
      if (!kOverlaps) ready = HasEnded(shared_.full[cursor_.stage], cursor_.parity);
      asm volatile("" : "+r"(inputs), "+r"(weights));  // Or the compiler would put this off.
    };
    // Only the low half of an operand's description varies.
    const auto operand = [&](uint32_t low) { return SwizzledOperand(&shared_) >> 32 << 32 | low; };
    const auto multiply_unit = [&](bool replaces) __attribute__((always_inline)) {
      const int stage = cursor_.stage;
      if (kOverlaps ? replaces : !ready) shared_.full[stage].Wait(cursor_.parity);
      float unscaled[kCount];
      float factors[kParts][2];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (kTurns) AwaitTurn();
        BeginWgmma();
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          WgmmaE4m3(unscaled, operand(inputs + 2 * step),
                    operand(weights + pass * C::kPassRows * kRowBytes / 16 + 2 * step), step > 0);
        }
        CommitWgmma();
        if (kTurns) PassTurn();
        if constexpr (kOverlaps) {
          if (replaces) StoreBoxes<false, true>(unstored_, sums, pass, pass + 1 == kPasses ? 2 : 1);
        }
        if (pass == 0) LoadFactors(stage, factors);
        if (pass == kPasses - 1) {
          cursor_.Advance();
          look_up();
          if (kOverlaps && units > 1) shared_.full[cursor_.stage].Wait(cursor_.parity);
        }
        AwaitWgmma<0>();
        PinRegisters(unscaled);
        if (pass == kPasses - 1) Release(stage);
        AddScaled(unscaled, factors, pass, sums, replaces);
      }
    };
    look_up();
    if constexpr (kOverlaps) multiply_unit(true), --units;
#pragma unroll(kOverlaps ? 4 : 1)
    for (; units > 0; --units) multiply_unit(false);
  }

  template <int kUnits>
  __device__ void MultiplyNarrow(float (&sums)[C::kN / 2], bool takes_turns) {
    int stages[kUnits];
#pragma unroll
    for (int& stage : stages) stage = AwaitStage();
    float unscaled[kUnits][C::kN / 2];
    float factors[kUnits][kParts][2];
    if (takes_turns) AwaitTurn();
#pragma unroll
    for (int u = 0; u < kUnits; ++u)
      StartFp8Unit(unscaled[u], Inputs(stages[u]), shared_.weights(stages[u]));
    if (takes_turns) PassTurn();
#pragma unroll
    for (int u = 0; u < kUnits; ++u) LoadFactors(stages[u], factors[u]);
    AwaitWgmma<0>();
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      PinRegisters(unscaled[u]);
      Release(stages[u]);
    }
#pragma unroll
    for (int u = 0; u < kUnits; ++u) AddScaled(unscaled[u], factors[u], 0, sums);
  }

  __device__ const std::byte* Inputs(int stage) const {
    return shared_.inputs[stage] + warpgroup_ * kWarpgroupTokens * kRowBytes;
  }

  // For each part of the tile's rows, and each of the thread's tokens.
  __device__ void LoadFactors(int stage, float (&factors)[kParts][2]) const {
    const float2 halves = shared_.weight_scales[stage];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = shared_.token_scales[stage][FirstTileToken() + i * 8];
      factors[0][i] = halves.x * scale;
      factors[kParts - 1][i] = halves.y * scale;
      if (kParts == 3) factors[1][i] = (in_odd_tile_ ? halves.y : halves.x) * scale;
    }
  }

  __device__ static void AddScaled(const float (&unscaled)[C::kPassRows / 2],
                                   const float (&factors)[kParts][2], int pass,
                                   float (&sums)[C::kN / 2], bool replaces = false) {
#pragma unroll
    for (int i = 0; i < C::kPassRows / 2; ++i) {
      const int sum = pass * C::kPassRows / 2 + i;
      const float factor = factors[sum / (C::kN / 2 / kParts)][i / 2 % 2];
      sums[sum] = replaces ? unscaled[i] * factor : fmaf(unscaled[i], factor, sums[sum]);
    }
  }

  // Of each thread's two tokens, the first block finishes one and the second block the other.
  template <int kRank>
  __device__ void JoinSums(const Tile& tile, float (&sums)[C::kN / 2]) {
    constexpr int kStrips = C::kN / kStripRows;
    auto* quads = reinterpret_cast<float4*>(shared_.outputs()) + threadIdx.x;
    if (threadIdx.x == 0)
      shared_.received.ArriveExpecting(C::kOutputBytes / (tile.tokens > kWarpgroupTokens ? 1 : 2));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      SendTo(1 - kRank, quads + strip * kTileConsumerThreads,
             Copied(QuadOf(sums, strip, 1 - kRank)), shared_.received);
    }
    shared_.received.Wait(0);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      AddToQuad(sums, strip, kRank, quads[strip * kTileConsumerThreads]);
  }

  // The copy engine writes the outputs while the next tile is multiplied. kUniform: the
  // compiler knows that the lanes agree on `tile`, so it can start a store without a loop over
  // them.
  template <bool kGated, bool kUniform = false>
  __device__ HADAL_INLINE void StoreBoxes(const Tile& tile, const float (&sums)[C::kN / 2],
                                          int first_half = 0, int end_half = 2) {
    constexpr int kOutputStrips = kGated ? C::kHalfStrips : 2 * C::kHalfStrips;
    const auto packed = [&](int strip, int half) {
      float4 values = QuadOf(sums, strip, half);
      if constexpr (kGated) {
        values = SwiGlu(values, QuadOf(sums, strip + C::kHalfStrips, half), gemm_.swiglu_limit);
      }
      return uint2{PackBf16(values.x, values.y), PackBf16(values.z, values.w)};
    };
    const int warp = kUniform ? warp_ : WarpIndex();
    // Odd tokens take the strips in another order, which keeps them out of the even ones' banks.
    const bool odd = LaneIndex() / 4 % 2 == 1;
#pragma unroll
    for (int first = first_half * kOutputStrips / 2; first < end_half * kOutputStrips / 2;
         first += kBoxStrips) {
      const int row = (tile.row_tile * kOutputStrips + first) * kStripRows;
      if (row >= gemm_.weight.rows) break;
      std::byte* box = shared_.outputs() + (warp * C::kBoxes + box_) * kBoxBytes;
      box_ = (box_ + 1) % C::kBoxes;
      AwaitStoreSources<C::kBoxes - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxStrips; ++i) {
        const int half = i / 2;
        const uint2 low = packed(first + i % 2, half);
        const uint2 high = packed(first + i % 2 + 2, half);
        const int offset = PieceOffset(LaneIndex() / 4 + 8 * half,
                                       i % 2 * 2 + LaneIndex() / 2 % 2 + (odd ? 4 : 0)) +
                           LaneIndex() % 2 * 8;
        *reinterpret_cast<uint2*>(box + offset) = odd ? high : low;
        *reinterpret_cast<uint2*>(box + (offset ^ 64)) = odd ? low : high;
      }
      FenceAsyncProxy();
      __syncwarp();
      if (kUniform ? Elected() : LaneIndex() == 0) {
        StoreBox(params_.out, tile.first_token + warp * kBoxTokens,
                 tile.io_group * gemm_.out_group_stride + row, box, gemm_.accumulate);
      }
      __syncwarp();
    }
  }

  const Params& params_;
  const Gemm& gemm_;
  typename C::Shared& shared_;
  const int warpgroup_;
  const int warp_ = Uniform(WarpIndex());
  Cursor<C::kStages> cursor_;
  unsigned box_ = 0;
  bool in_odd_tile_ = false;
  Tile unstored_ = {};  // Past the last row if there is none.
};

template <typename C, bool kOverlapped>
__global__ void __launch_bounds__(kTileThreads, 1)
    ScaledGemmKernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte scaled_shared[];
  auto& shared = *Settled(reinterpret_cast<typename C::Shared*>(scaled_shared));
  // Narrower tiles are bound by loading their tokens.
  if (C::kN >= 128 && params.token_tiles == 1 && params.reads_once) PrefetchFirstWeights<C>(params);
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].Init(5);  // Twice from each half of the weights, once from the tokens.
    shared.empty[threadIdx.x].Init(2 * kConsumerWarps);
    if (threadIdx.x == 0) shared.received.Init(1);
    FenceAsyncProxy();
  }
  if (const int map = threadIdx.x - kTileConsumerThreads; map >= 0 && map < (params.boxed ? 3 : 2))
    asm volatile("prefetch.tensormap [%0];" ::"l"(map < 2 ? params.halves + map : &params.out));
  AdmitBeside(params.overlap);
  ArriveInCluster();
  AwaitCluster();
  if (WarpgroupIndex() == 2) {
    ShrinkRegisters<40>();
    const int role = Uniform(WarpIndex()) - kConsumerWarps;
    if (role < 2) FetchWeights<C>(params, shared, role);
    if (role == 2) FetchTokens<C>(params, shared);
    __syncwarp();
  } else {
    GrowRegisters<232>();
    if constexpr (kOverlapped) {
      Consumer<C>(params, shared).RunOverlapped();
    } else {
      Consumer<C>(params, shared).Run();
    }
  }
  // The other block's consumers may still release stages here.
  ArriveInCluster();
  AwaitCluster();
}

// A routed tile may name any group that is not far.
CUtensorMap MapStrips(const Gemm& gemm, const PackedMatrix& matrix, int box_strips) {
  return MapLargeBoxes(Tensor::Dense(matrix.values, DType::kU8, matrix.strips(),
                                     int64_t{matrix.units_per_strip} * kUnitBytes),
                       gemm.routed() ? INT32_MAX : matrix.groups, matrix.group_bytes, box_strips);
}

bool TakesBoxes(const Gemm& gemm) {
  const bool whole =
      gemm.routed() || gemm.weight.groups == 1 || gemm.weight.rows % (kBoxStrips * kStripRows) == 0;
  return whole && gemm.out.dtype == DType::kBf16 && gemm.bias == nullptr &&
         gemm.weight.rows % 8 == 0 && gemm.out.stride % 8 == 0 &&
         reinterpret_cast<uintptr_t>(gemm.out.data) % 16 == 0;
}

bool Overlaps(const Gemm& gemm) {
  return TakesBoxes(gemm) && !gemm.routed() && !gemm.gated() && gemm.weight.groups == 1;
}

template <int kN>
void Launch(Stream& stream, Params params) {
  using C = Config<kN>;
  const Gemm& gemm = params.gemm;
  params.halves[0] = MapStrips(gemm, gemm.weight, C::kHalfStrips);
  params.halves[1] = gemm.gated() ? MapStrips(gemm, gemm.up, C::kHalfStrips) : params.halves[0];
  params.boxed = C::kBoxes > 0 && TakesBoxes(gemm);
  const int last_group = gemm.routed() ? 0 : (gemm.weight.groups - 1) * gemm.out_group_stride;
  if (params.boxed)
    params.out = MapSwizzledBoxes(gemm.out.Cols(0, last_group + gemm.weight.rows), kBoxTokens);
  params.row_tiles = RowTiles(gemm, kN);
  const int pairs = std::min(params.pair_rows() * params.pair_cols(), stream.num_sms() / 2);
  stream.Launch(Overlaps(gemm) ? ScaledGemmKernel<C, (C::kBoxes > 0)>
                               : ScaledGemmKernel<C, (kN == kThirdsWidth)>,
                {.grid = dim3(2 * pairs),
                 .block = kTileThreads,
                 .shared_bytes = sizeof(typename C::Shared),
                 .cluster = dim3(2),
                 .stage = gemm.stage()},
                params);
}

void PlanAndLaunch(Stream& stream, const Gemm& gemm, const Fp8Input& input,
                   const Overlap& overlap) {
  // The tiles that are likely to have tokens, and the groups that they multiply.
  const int rows = static_cast<int>(gemm.out.rows);
  const int groups = std::min(gemm.weight.groups, rows);
  const int tiles = gemm.routed() ? std::max(groups, CeilDiv(rows, kTileTokens)) : TokenTiles(gemm);
  const bool pairs_tokens = tiles >= 2 * groups && (tiles % 2 == 0 || tiles > 8);
  Params params = {.gemm = gemm,
                   .input = input,
                   .overlap = overlap,
                   .token_tiles = TokenTiles(gemm),
                   .pairing = pairs_tokens ? Pairing::kTokens : Pairing::kRows,
                   .reads_once = !gemm.routed() && rows <= kTileTokens};
  int width = ChooseWidth(gemm, tiles, 32, overlap.sms);
  // Narrow tiles are bound by loading their tokens, which halving the columns halves.
  constexpr int kFewestSplitUnits = 16;
  for (int split = 32; !gemm.routed() && input.units >= kFewestSplitUnits && split <= kWidestSplit;
       split *= 2) {
    if (2 * tiles * RowTiles(gemm, split) > overlap.sms) continue;
    width = split;
    params.pairing = Pairing::kUnits;
    break;
  }
  const auto cost = [&](int choice) { return CostOfWidth(gemm, tiles, choice, overlap.sms); };
  if (width == 256 && Overlaps(gemm) && cost(kThirdsWidth) < cost(width))
    return Launch<kThirdsWidth>(stream, params);
  // Storing such a short tile is a good part of its time, so a block does better with two in turn.
  constexpr int kMostShortUnits = 4;
  if (width == 256 && params.reads_once && input.units <= kMostShortUnits) width = 128;
  switch (width) {
    case 32:
      return Launch<32>(stream, params);
    case 64:
      return Launch<64>(stream, params);
    case 128:
      return Launch<128>(stream, params);
    default:
      return Launch<256>(stream, params);
  }
}

}  // namespace
}  // namespace scaled

void ScaledGemm(Stream& stream, const Gemm& gemm, const Fp8Input& input, const Overlap& overlap) {
  if (!stream.measuring()) scaled::PlanAndLaunch(stream, gemm, input, overlap);
}

}  // namespace hadal::gpu::sm90
