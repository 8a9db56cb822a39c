// FP8 blocks times many tokens.
//
// Work split: persistent pairs of blocks walk the tiles (tile.cuh). The two take either the same
// weights or the same tokens, and each fetches half of what they share for both. Two warps fetch
// weights, without waiting for the kernel ahead, and one tokens. Each unit has its own scales,
// so a consumer sums its products apart and then scales them, while the other has the tensor cores.
//
// Speed: bound by the tensor cores. Without the sharing, L2 could not feed them.

#include <algorithm>

#include "backend/gpu/core/sm90_cluster.cuh"
#include "backend/gpu/core/sm90_copies.cuh"
#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/tile.cuh"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kConsumerWarps = kTileConsumerThreads / kWarpSize;
constexpr int kUnitBytes = UnitBytes(Element::kE4m3);
static_assert(kUnitBytes == kLargeBoxBytes);

// Outputs leave in boxes of a warp's 16 tokens by 64 rows.
constexpr int kBoxTokens = 16;
constexpr int kBoxStrips = 4;
constexpr int kBoxBytes = kBoxTokens * kRowBytes;

template <int kRows>
struct Config {
  static constexpr int kN = kRows;
  static constexpr int kBoxes = kN == 256 ? 2 : 0;  // For each warp. Narrow tiles store directly.
  static constexpr int kHalfStrips = kN / kStripRows / 2;
  static constexpr int kHalfBytes = kHalfStrips * kUnitBytes;
  static constexpr int kPassRows = std::min(kN, kFp8BlockSize);    // What the registers allow.
  static constexpr int kUnitsAtOnce = kN < kFp8BlockSize ? 2 : 1;  // To wait less often.
  static constexpr int kInputBytes = kTileTokens * kRowBytes;
  static constexpr int kOutputBytes = kConsumerWarps * kBoxes * kBoxBytes;
  static constexpr int kStages =
      (kSharedLimit - kOutputBytes) /
      (kInputBytes + 2 * kHalfBytes + 4 * (kTileTokens + 2) + 2 * sizeof(Barrier));

  struct Shared {
    std::byte inputs[kStages][kInputBytes];
    std::byte weights_then_outputs[kStages * 2 * kHalfBytes + kOutputBytes];
    float token_scales[kStages][kTileTokens];
    float2 weight_scales[kStages];
    Barrier full[kStages];
    Barrier empty[kStages];

    __device__ std::byte* weights(int stage) {
      return weights_then_outputs + stage * 2 * kHalfBytes;
    }
    __device__ std::byte* outputs() { return weights(kStages); }
  };
  static_assert(sizeof(Shared) <= kSharedLimit);
};

struct Params {
  CUtensorMap halves[2];  // The weights of each half of a tile, with a strip for a row.
  CUtensorMap out;        // If `boxed`.
  Gemm gemm;
  Fp8Input input;
  int token_tiles;
  int row_tiles;
  bool pairs_tokens;  // A pair takes two token tiles. Else it takes two row tiles.
  bool boxed;

  HADAL_HOST_DEVICE int pair_rows() const { return CeilDiv(token_tiles, pairs_tokens ? 2 : 1); }
  HADAL_HOST_DEVICE int pair_cols() const { return CeilDiv(row_tiles, pairs_tokens ? 1 : 2); }
};

__device__ int Rank() { return blockIdx.x % 2; }

struct Work {
  Tile tile;  // Without tokens, the block only keeps step with the other.
  int token_tile;
  bool shares_weights;
  bool shares_tokens;
};

// Calls `run` for each of the pair's turns in which either block has tokens.
template <bool kWholeWarp, typename Run>
__device__ void ForEachWork(const Params& params, Run run) {
  const int turns = params.pair_rows() * params.pair_cols();
  for (int turn = blockIdx.x / 2; turn < turns; turn += gridDim.x / 2) {
    const int2 place = PlaceInBands(turn, params.pair_rows(), params.pair_cols());
    const auto token_tile = [&](int rank) {
      return params.pairs_tokens ? 2 * place.x + rank : place.x;
    };
    const auto tile_of = [&](int rank) {
      const int row_tile = params.pairs_tokens ? place.y : 2 * place.y + rank;
      const bool exists = token_tile(rank) < params.token_tiles && row_tile < params.row_tiles;
      return exists ? TileAt(params.gemm, token_tile(rank), row_tile) : Tile{};
    };
    Tile own = tile_of(Rank());
    Tile other = tile_of(1 - Rank());
    if constexpr (kWholeWarp)
      own.tokens = Uniform(own.tokens), other.tokens = Uniform(other.tokens);
    if (own.tokens == 0 && other.tokens == 0) continue;
    const bool both = own.tokens > 0 && other.tokens > 0;
    run(Work{.tile = own,
             .token_tile = token_tile(Rank()),
             .shares_weights = both && params.pairs_tokens && own.group == other.group,
             .shares_tokens = both && !params.pairs_tokens});
  }
}

// One lane runs this for each half of the tile.
template <typename C>
__device__ void FetchWeights(const Params& params, typename C::Shared& shared, int half) {
  const Gemm& gemm = params.gemm;
  const PackedMatrix& matrix = gemm.gated() && half == 1 ? gemm.up : gemm.weight;
  if (gemm.routed()) AwaitInputs();
  Cursor<C::kStages> cursor;
  ForEachWork<false>(params, [&](const Work& work) {
    const Tile& tile = work.tile;
    const int strip =
        matrix.Strip((gemm.gated() ? tile.row_tile : 2 * tile.row_tile + half) * C::kHalfStrips);
    const float* scales = matrix.BlockScales(tile.group, strip);
    for (int unit = 0; unit < matrix.units_per_strip; ++unit, cursor.Advance()) {
      shared.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Barrier& full = shared.full[cursor.stage];
      full.ArriveExpecting(tile.tokens > 0 ? C::kHalfBytes : 0);
      std::byte* target = shared.weights(cursor.stage) + half * C::kHalfBytes;
      const int column = unit * (kUnitBytes / kLargeBoxWordBytes);
      if (work.shares_weights) {
        if (half == Rank())
          CopyGroupBoxToPair(target, params.halves[half], tile.group, strip, column, full);
      } else if (tile.tokens > 0) {
        CopyGroupBox(target, params.halves[half], tile.group, strip, column, full);
      }
      CopyAsync4(&shared.weight_scales[cursor.stage].x + half, scales + unit);
      full.ArriveAfterCopies();
    }
  });
  CommitCopies();
  AwaitCopies<0>();
}

// One lane runs this.
template <typename C>
__device__ void FetchTokens(const Params& params, typename C::Shared& shared) {
  constexpr int kScaleBytes = sizeof(shared.token_scales[0]);
  AwaitInputs();
  Cursor<C::kStages> cursor;
  ForEachWork<false>(params, [&](const Work& work) {
    const int bytes = work.tile.tokens * kRowBytes;
    const std::byte* block = params.input.Block(work.token_tile, 0);
    for (int unit = 0; unit < params.input.units; ++unit, cursor.Advance()) {
      shared.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Barrier& full = shared.full[cursor.stage];
      full.ArriveExpecting(bytes > 0 ? bytes + kScaleBytes : 0);
      if (bytes == 0) continue;
      // Stale rows reach only outputs that are not stored.
      if (const int offset = Rank() * bytes / 2; work.shares_tokens) {
        CopyBulkToPair(shared.inputs[cursor.stage] + offset, block + offset, bytes / 2, full);
      } else {
        CopyBulk(shared.inputs[cursor.stage], block, bytes, full);
      }
      CopyBulk(shared.token_scales[cursor.stage], block + C::kInputBytes, kScaleBytes, full);
      block += C::kInputBytes + kScaleBytes;
    }
  });
}

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Params& params, typename C::Shared& shared)
      : params_(params), gemm_(params.gemm), shared_(shared), warpgroup_(WarpgroupIndex()) {}

  __device__ void Run() {
    constexpr int kPasses = C::kN / C::kPassRows;
    if (warpgroup_ == 1) PassTurn();
    AwaitInputs();
    ForEachWork<true>(params_, [&](const Work& work) {
      const Tile& tile = work.tile;
      if (warpgroup_ * kWarpgroupTokens >= tile.tokens) return Idle();
      float sums[C::kN / 2] = {};
      const bool takes_turns = tile.tokens > kWarpgroupTokens;
      if (kPasses > 1 && !gemm_.gated() &&
          tile.row_tile * C::kN + C::kPassRows >= gemm_.weight.rows) {
        Multiply<1>(sums, takes_turns);
      } else {
        Multiply<kPasses>(sums, takes_turns);
      }
      if constexpr (C::kBoxes > 0) {
        if (params_.boxed && (Uniform(WarpIndex()) + 1) * kBoxTokens <= tile.tokens) {
          return gemm_.gated() ? StoreBoxes<true>(tile, sums) : StoreBoxes<false>(tile, sums);
        }
      }
      StoreTile<false>(gemm_, tile, sums);
    });
    if (warpgroup_ == 0) AwaitTurn();
    AwaitStoreSources<0>();
  }

 private:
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
    for (int unit = 0; unit < params_.input.units; ++unit) Release(AwaitStage());
  }

  // Left alone the warpgroups fall into step, and the tensor cores rest while both scale.
  template <int kPasses>
  __device__ void Multiply(float (&sums)[C::kN / 2], bool takes_turns) {
    int unit = 0;
#pragma unroll 1
    for (; unit + C::kUnitsAtOnce <= params_.input.units; unit += C::kUnitsAtOnce) {
      MultiplyUnits<kPasses, C::kUnitsAtOnce>(sums, takes_turns);
    }
    if constexpr (C::kUnitsAtOnce > 1) {
#pragma unroll 1
      for (; unit < params_.input.units; ++unit) MultiplyUnits<kPasses, 1>(sums, takes_turns);
    }
  }
  __device__ void AwaitTurn() const { SyncNamed(1 + warpgroup_, kTileConsumerThreads); }
  __device__ void PassTurn() const { ArriveNamed(2 - warpgroup_, kTileConsumerThreads); }

  template <int kPasses, int kUnits>
  __device__ void MultiplyUnits(float (&sums)[C::kN / 2], bool takes_turns) {
    constexpr int kCount = C::kPassRows / 2;
    int stages[kUnits];
#pragma unroll
    for (int& stage : stages) stage = AwaitStage();
    float unscaled[kUnits][kCount];
    float factors[kUnits][2][2];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (takes_turns) AwaitTurn();
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        StartFp8Unit(unscaled[u],
                     shared_.inputs[stages[u]] + warpgroup_ * kWarpgroupTokens * kRowBytes,
                     shared_.weights(stages[u]) + pass * C::kPassRows * kRowBytes);
      }
      if (takes_turns) PassTurn();
#pragma unroll
      for (int i = 0; pass == 0 && i < 2 * kUnits; ++i) {
        const float2 halves = shared_.weight_scales[stages[i / 2]];
        const float scale = shared_.token_scales[stages[i / 2]][FirstTileToken() + i % 2 * 8];
        factors[i / 2][0][i % 2] = halves.x * scale;
        factors[i / 2][1][i % 2] = halves.y * scale;
      }
      AwaitWgmma<0>();
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        PinRegisters(unscaled[u]);
        if (pass == kPasses - 1) Release(stages[u]);
      }
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const int sum = pass * kCount + i;
          sums[sum] += unscaled[u][i] * factors[u][sum / (C::kN / 4)][i / 2 % 2];
        }
      }
    }
  }

  // The copy engine writes the outputs while the next tile is multiplied.
  template <bool kGated>
  __device__ void StoreBoxes(const Tile& tile, const float (&sums)[C::kN / 2]) {
    constexpr int kOutputStrips = kGated ? C::kHalfStrips : 2 * C::kHalfStrips;
    const auto packed = [&](int strip, int half) {
      float4 values = QuadOf(sums, strip, half);
      if constexpr (kGated) {
        values = SwiGlu(values, QuadOf(sums, strip + C::kHalfStrips, half), gemm_.swiglu_limit);
      }
      return uint2{PackBf16(values.x, values.y), PackBf16(values.z, values.w)};
    };
    // Odd tokens take the strips in another order, which keeps them out of the even ones' banks.
    const bool odd = LaneIndex() / 4 % 2 == 1;
#pragma unroll
    for (int first = 0; first < kOutputStrips; first += kBoxStrips) {
      const int row = (tile.row_tile * kOutputStrips + first) * kStripRows;
      if (row >= gemm_.weight.rows) break;
      std::byte* box = shared_.outputs() + (WarpIndex() * C::kBoxes + box_) * kBoxBytes;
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
      if (LaneIndex() == 0) {
        StoreBox(params_.out, tile.first_token + WarpIndex() * kBoxTokens, row, box,
                 gemm_.accumulate);
      }
    }
  }

  const Params& params_;
  const Gemm& gemm_;
  typename C::Shared& shared_;
  const int warpgroup_;
  Cursor<C::kStages> cursor_;
  unsigned box_ = 0;
};

template <typename C>
__global__ void __launch_bounds__(kTileThreads, 1)
    ScaledGemmKernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte scaled_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(scaled_shared);
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].Init(5);  // Twice from each half of the weights, once from the tokens.
    shared.empty[threadIdx.x].Init(2 * kConsumerWarps);
    FenceAsyncProxy();
  }
  AdmitNextKernel();
  ArriveInCluster();
  AwaitCluster();
  if (WarpgroupIndex() == 2) {
    ShrinkRegisters<40>();
    if (const int role = Uniform(WarpIndex()) - kConsumerWarps; LaneIndex() == 0) {
      if (role < 2) FetchWeights<C>(params, shared, role);
      if (role == 2) FetchTokens<C>(params, shared);
    }
    __syncwarp();
  } else {
    GrowRegisters<232>();
    Consumer<C>(params, shared).Run();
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
  return gemm.out.dtype == DType::kBf16 && gemm.bias == nullptr && gemm.weight.rows % 8 == 0 &&
         gemm.out.stride % 8 == 0 && reinterpret_cast<uintptr_t>(gemm.out.data) % 16 == 0;
}

template <int kN>
void Launch(Stream& stream, Params params) {
  using C = Config<kN>;
  const Gemm& gemm = params.gemm;
  params.halves[0] = MapStrips(gemm, gemm.weight, C::kHalfStrips);
  params.halves[1] = gemm.gated() ? MapStrips(gemm, gemm.up, C::kHalfStrips) : params.halves[0];
  params.boxed = C::kBoxes > 0 && TakesBoxes(gemm);
  if (params.boxed) params.out = MapSwizzledBoxes(gemm.out.Cols(0, gemm.weight.rows), kBoxTokens);
  params.row_tiles = RowTiles(gemm, kN);
  const int pairs = std::min(params.pair_rows() * params.pair_cols(), stream.num_sms() / 2);
  stream.Launch(ScaledGemmKernel<C>,
                {.grid = dim3(2 * pairs),
                 .block = kTileThreads,
                 .shared_bytes = sizeof(typename C::Shared),
                 .cluster = dim3(2),
                 .stage = gemm.stage()},
                params);
}

}  // namespace

void ScaledGemm(Stream& stream, const Gemm& gemm, const Fp8Input& input) {
  if (stream.measuring()) return;
  // The tiles that are likely to have tokens, and the groups that they multiply.
  const int rows = static_cast<int>(gemm.out.rows);
  const int groups = std::min(gemm.weight.groups, rows);
  const int tiles = std::max(groups, CeilDiv(rows, kTileTokens));
  const Params params = {.gemm = gemm,
                         .input = input,
                         .token_tiles = TokenTiles(gemm),
                         .pairs_tokens = tiles >= 2 * groups && (tiles % 2 == 0 || tiles > 8)};
  switch (ChooseWidth(gemm, tiles, 32, stream.num_sms())) {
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

}  // namespace hadal::gpu::sm90
