// The work of scaled.cu's pairs of blocks, and how their producers fill the stages.
#pragma once

#include "backend/gpu/core/sm90_cluster.cuh"
#include "backend/gpu/core/sm90_copies.cuh"
#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/tile.cuh"

namespace hadal::gpu::sm90::scaled {

inline constexpr int kConsumerWarps = kTileConsumerThreads / kWarpSize;
inline constexpr int kUnitBytes = UnitBytes(Element::kE4m3);
static_assert(kUnitBytes == kLargeBoxBytes);

// Outputs leave in boxes of a warp's 16 tokens by 64 rows.
inline constexpr int kBoxTokens = 16;
inline constexpr int kBoxStrips = 4;
inline constexpr int kBoxBytes = kBoxTokens * kRowBytes;

inline constexpr int kWidestSplit = 128;

// Only for overlapped products. A tile's outer thirds lie in different blocks of scales, and the
// middle one goes with the first in even tiles and with the last in odd ones.
inline constexpr int kThirdsWidth = 192;

template <int kRows>
struct Config {
  static constexpr int kN = kRows;
  static constexpr int kBoxes = kN > 128 ? 2 : 0;  // For each warp. Narrow tiles store directly.
  static constexpr int kHalfStrips = kN / kStripRows / 2;
  static constexpr int kHalfBytes = kHalfStrips * kUnitBytes;
  static constexpr int kPassRows = kN == 256 ? kN / 2 : kN;  // What the registers allow.
  static constexpr int kInputBytes = kTileTokens * kRowBytes;
  static constexpr bool kSplits = kN <= kWidestSplit;
  static constexpr int kOutputBytes =
      kSplits ? 4 * kWarpgroupTokens * kN : kConsumerWarps * kBoxes * kBoxBytes;
  static constexpr int kStages =
      (kSharedLimit - kOutputBytes - sizeof(Barrier)) /
      (kInputBytes + 2 * kHalfBytes + 4 * (kTileTokens + 2) + 2 * sizeof(Barrier));

  struct Shared {
    std::byte inputs[kStages][kInputBytes];
    std::byte weights_then_outputs[kStages * 2 * kHalfBytes + kOutputBytes];
    float token_scales[kStages][kTileTokens];
    float2 weight_scales[kStages];
    Barrier full[kStages];
    Barrier empty[kStages];
    Barrier received;

    __device__ std::byte* weights(int stage) {
      return weights_then_outputs + stage * 2 * kHalfBytes;
    }
    __device__ std::byte* outputs() { return weights(kStages); }
  };
  static_assert(sizeof(Shared) <= kSharedLimit);
};

__device__ inline int Rank() { return blockIdx.x % 2; }

// What the blocks of a pair differ in. With kUnits they have one tile, and no pair has another.
enum class Pairing { kTokens, kRows, kUnits };

struct Params {
  CUtensorMap halves[2];  // The weights of each half of a tile, with a strip for a row.
  CUtensorMap out;        // If `boxed`.
  Gemm gemm;
  Fp8Input input;
  Overlap overlap;
  int token_tiles;
  int row_tiles;
  Pairing pairing;
  bool boxed;
  bool reads_once;  // No weight is needed by two tiles.

  HADAL_HOST_DEVICE int pair_rows() const {
    return CeilDiv(token_tiles, pairing == Pairing::kTokens ? 2 : 1);
  }
  HADAL_HOST_DEVICE int pair_cols() const {
    return CeilDiv(row_tiles, pairing == Pairing::kRows ? 2 : 1);
  }
  __device__ int first_unit() const {
    return pairing == Pairing::kUnits ? Rank() * (input.units / 2) : 0;
  }
  __device__ int end_unit() const {
    return pairing == Pairing::kUnits && Rank() == 0 ? input.units / 2 : input.units;
  }
};

struct Work {
  Tile tile;  // Without tokens, the block only keeps step with the other.
  int token_tile;
  bool shares_weights;
  bool shares_tokens;
};

// Calls `run` for each of the pair's turns in which either block has tokens. The whole warp calls
// this.
template <typename Run>
__device__ void ForEachWork(const Params& params, Run run) {
  const int turns = params.pair_rows() * params.pair_cols();
  const int step = gridDim.x / 2;
  int2 lane_place = {};
  for (int turn = blockIdx.x / 2, index = 0; turn < turns; turn += step, ++index) {
    // The divisions would hold up the tensor cores, so a warp's lanes do those of 32 turns at once.
    if (index % kWarpSize == 0) {
      lane_place = PlaceInBands(min(turn + LaneIndex() * step, turns - 1), params.pair_rows(),
                                params.pair_cols());
    }
    const int2 place = {__shfl_sync(kAllLanes, lane_place.x, index),
                        __shfl_sync(kAllLanes, lane_place.y, index)};
    const auto token_tile = [&](int rank) {
      return params.pairing == Pairing::kTokens ? 2 * place.x + rank : place.x;
    };
    const auto tile_of = [&](int rank) {
      const int row_tile = params.pairing == Pairing::kRows ? 2 * place.y + rank : place.y;
      const bool exists = token_tile(rank) < params.token_tiles && row_tile < params.row_tiles;
      if (!exists) return Tile{};
      if (params.gemm.routed() || params.gemm.weight.groups > 1)
        return TileAt(params.gemm, token_tile(rank), row_tile);
      const int first = token_tile(rank) * kTileTokens;
      return Tile{0, 0, first, min(kTileTokens, static_cast<int>(params.gemm.x.rows) - first),
                  row_tile};
    };
    Tile own = tile_of(Rank());
    Tile other = tile_of(1 - Rank());
    own.tokens = Uniform(own.tokens), other.tokens = Uniform(other.tokens);
    if (own.tokens == 0 && other.tokens == 0) continue;
    const bool both = own.tokens > 0 && other.tokens > 0;
    run(Work{
        .tile = own,
        .token_tile = token_tile(Rank()),
        .shares_weights = both && params.pairing == Pairing::kTokens && own.group == other.group,
        .shares_tokens = both && params.pairing == Pairing::kRows});
  }
}

// Which matrix a half of a tile is in, and its first strip there.
__device__ inline const PackedMatrix& MatrixOfHalf(const Gemm& gemm, int half) {
  return gemm.gated() && half == 1 ? gemm.up : gemm.weight;
}
template <typename C>
__device__ int FirstStrip(const Gemm& gemm, int row_tile, int half) {
  return (gemm.gated() ? row_tile : 2 * row_tile + half) * C::kHalfStrips;
}

// The consumers ask L2 for the block's first weights. The producers can send for them only once the
// pair has met and the maps are there. More than this delays the tokens.
template <typename C>
__device__ void PrefetchFirstWeights(const Params& params) {
  constexpr int kLineBytes = 128;
  constexpr int kStripLines = kUnitBytes / kLineBytes;
  const int unit = params.first_unit() + threadIdx.x / C::kN;
  if (threadIdx.x >= kTileConsumerThreads || unit >= params.end_unit()) return;
  const int row_tile = blockIdx.x / (params.pairing == Pairing::kUnits ? 2 : 1);
  const int strip = threadIdx.x % C::kN / kStripLines;
  const int half = strip / C::kHalfStrips;
  const int first = FirstStrip<C>(params.gemm, row_tile, half);
  Prefetch(MatrixOfHalf(params.gemm, half).Units(0, first + strip % C::kHalfStrips) +
           unit * kUnitBytes + threadIdx.x % kStripLines * kLineBytes);
}

// A warp runs this for each half of the tile.
template <typename C>
__device__ void FetchWeights(const Params& params, typename C::Shared& shared, int half) {
  const Gemm& gemm = params.gemm;
  const PackedMatrix& matrix = MatrixOfHalf(gemm, half);
  const uint64_t policy = CachePolicy(params.reads_once);
  if (gemm.routed()) AwaitBeside(params.overlap);
  Cursor<C::kStages> cursor;
  ForEachWork(params, [&](const Work& work) {
    const Tile& tile = work.tile;
    const int strip = matrix.Strip(FirstStrip<C>(gemm, tile.row_tile, half));
    const int to_last_third = C::kN == kThirdsWidth ? half * C::kHalfStrips / 3 : 0;
    const float* scales = matrix.BlockScales(tile.group, strip + to_last_third);
    for (int unit = params.first_unit(); unit < params.end_unit(); ++unit, cursor.Advance()) {
      shared.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Barrier& full = shared.full[cursor.stage];
      if (Elected()) {
        full.ArriveExpecting(tile.tokens > 0 ? C::kHalfBytes : 0);
        std::byte* target = shared.weights(cursor.stage) + half * C::kHalfBytes;
        const int column = unit * (kUnitBytes / kLargeBoxWordBytes);
        if (work.shares_weights) {
          if (half == Rank())
            CopyGroupBoxToPair(target, params.halves[half], tile.group, strip, column, full);
        } else if (tile.tokens > 0) {
          CopyGroupBoxWith(policy, target, params.halves[half], tile.group, strip, column, full);
        }
        CopyAsync4(&shared.weight_scales[cursor.stage].x + half, scales + unit);
        full.ArriveAfterCopies();
      }
      __syncwarp();
    }
  });
  CommitCopies();
  AwaitCopies<0>();
}

// A warp runs this.
template <typename C>
__device__ void FetchTokens(const Params& params, typename C::Shared& shared) {
  constexpr int kScaleBytes = sizeof(shared.token_scales[0]);
  AwaitBeside(params.overlap);
  Cursor<C::kStages> cursor;
  ForEachWork(params, [&](const Work& work) {
    const int bytes = work.tile.tokens * kRowBytes;
    const std::byte* block = params.input.Block(work.token_tile, params.first_unit());
    for (int unit = params.first_unit(); unit < params.end_unit(); ++unit, cursor.Advance()) {
      shared.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Barrier& full = shared.full[cursor.stage];
      if (Elected()) {
        full.ArriveExpecting(bytes > 0 ? bytes + kScaleBytes : 0);
        if (bytes > 0) {
          // Stale rows reach only outputs that are not stored.
          if (const int offset = Rank() * bytes / 2; work.shares_tokens) {
            CopyBulkToPair(shared.inputs[cursor.stage] + offset, block + offset, bytes / 2, full);
          } else {
            CopyBulk(shared.inputs[cursor.stage], block, bytes, full);
          }
          CopyBulk(shared.token_scales[cursor.stage], block + C::kInputBytes, kScaleBytes, full);
        }
      }
      __syncwarp();
      block += C::kInputBytes + kScaleBytes;
    }
  });
}

}  // namespace hadal::gpu::sm90::scaled
