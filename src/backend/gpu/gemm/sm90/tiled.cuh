// The frame of the kernels for many 16-bit tokens, which differ in how they multiply.
//
// One persistent block for each SM walks the tiles (tile.cuh). A producer warpgroup fetches the
// weights in boxes, and the tokens too unless it must gather them.
#pragma once

#include <algorithm>

#include "backend/gpu/core/sm90_copies.cuh"
#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/sm90/tile.cuh"
#include "backend/gpu/gemm/sm90/unit_boxes.cuh"

namespace hadal::gpu::sm90 {

template <Element kWeights, int kRows>
struct TiledConfig {
  static constexpr Element kElement = kWeights;
  static constexpr int kN = kRows;
  static constexpr int kStrips = kN / kStripRows;
  static constexpr bool kWidens = kElement == Element::kE4m3;  // To BF16, in shared memory.
  static constexpr int kSlotBytes = UnitBytes(kElement);
  // Rows of 128 bytes that a token's share of a unit fills.
  static constexpr int kPanels = UnitCols(kElement) * 2 / kRowBytes;
  static constexpr int kInputBytes = kPanels * kTileTokens * kRowBytes;
  static constexpr int kWeightBytes = kStrips * kSlotBytes;
  static constexpr int kWidenedBytes = kWidens ? kPanels * kN * kRowBytes : 0;
  static constexpr int kScales = 2;  // Of the two halves of E4M3 weights.
  static constexpr int kStageBytes = kInputBytes + kWeightBytes + 4 * kScales + 2 * sizeof(Barrier);
  static constexpr int kStages = std::min(8, (kSharedLimit - 2 * kWidenedBytes) / kStageBytes);

  struct Shared {
    std::byte inputs[kStages][kInputBytes];
    std::byte widened_then_weights[2 * kWidenedBytes + kStages * kWeightBytes];
    Barrier full[kStages];
    Barrier empty[kStages];
    float scales[kStages][kScales];

    __device__ std::byte* widened(int turn) { return widened_then_weights + turn * kWidenedBytes; }
    __device__ std::byte* weights(int stage) { return widened(2) + stage * kWeightBytes; }
  };
  static_assert(sizeof(Shared) <= kSharedLimit);
};

struct TiledParams {
  UnitBoxes boxes;
  CUtensorMap x;  // If `boxed`.
  bool boxed;
  Gemm gemm;
  int token_tiles;
  int row_tiles;
  Overlap overlap;
};

__device__ inline Tile FindTile(const TiledParams& params, int work) {
  const int2 place = PlaceInBands(work, params.token_tiles, params.row_tiles);
  return TileAt(params.gemm, place.x, place.y);
}

// The first two warps also fetch a half of the weights each.
template <typename C, bool kBoxed>
__device__ void Produce(const TiledParams& params, typename C::Shared& shared) {
  constexpr int kRowsPerPass = kWarpgroupThreads / 8;
  constexpr int kPasses = kBoxed ? 1 : kTileTokens / kRowsPerPass;
  constexpr int kPanelCols = kRowBytes / 2;
  constexpr int kHalfBytes = C::kWeightBytes / 2;
  const Gemm& gemm = params.gemm;
  const int thread = threadIdx.x - kTileConsumerThreads;
  const int warp = Uniform(thread / kWarpSize);
  Cursor<C::kStages> cursor;
  for (int work = blockIdx.x; work < params.token_tiles * params.row_tiles; work += gridDim.x) {
    const Tile tile = FindTile(params, work);
    const int tokens = Uniform(tile.tokens);
    if (tokens == 0) continue;
    const int first_col = tile.io_group * gemm.x_group_stride;
    const Bf16* rows[kPasses];
#pragma unroll
    for (int i = 0; !kBoxed && i < kPasses; ++i) {
      const int row = tile.first_token + min(i * kRowsPerPass + thread / 8, tile.tokens - 1);
      rows[i] = gemm.x.Row<Bf16>(gemm.routing.x_rows != nullptr ? gemm.routing.x_rows[row] : row) +
                first_col;
    }
    const int strip = (gemm.gated() ? tile.row_tile : 2 * tile.row_tile + warp) * (C::kStrips / 2);
    const float* scales =
        (gemm.gated() && warp == 1 ? gemm.up : gemm.weight).BlockScales(tile.group, strip);
    int3 place = {0, Uniform(strip), Uniform(tile.group)};

#pragma unroll 1
    for (; place.x < gemm.weight.units_per_strip; ++place.x, cursor.Advance()) {
      shared.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Barrier& full = shared.full[cursor.stage];
      if (warp < 2) {
        FetchUnits(shared.weights(cursor.stage) + warp * kHalfBytes, params.boxes.halves[warp],
                   place, kHalfBytes, full);
        if (C::kWidens && LaneIndex() == 0)
          CopyAsync4(&shared.scales[cursor.stage][warp], scales + place.x);
      }
      if (kBoxed && thread == 2 * kWarpSize) full.ArriveExpecting(C::kInputBytes);
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        const int col = (place.x * C::kPanels + panel) * kPanelCols;
        std::byte* target = shared.inputs[cursor.stage] + panel * kTileTokens * kRowBytes;
        if constexpr (kBoxed) {
          if (thread == 2 * kWarpSize)
            CopyBox(target, params.x, tile.first_token, first_col + col, full);
        } else {
          const bool inside = col + thread % 8 * 8 < gemm.weight.cols;
#pragma unroll
          for (int i = 0; i < kPasses; ++i) {
            // Stale rows reach only outputs that are not stored.
            if (i % 2 == 0 && i * kRowsPerPass >= tokens) break;
            CopyAsync16(target + PieceOffset(thread / 8, thread % 8) + i * kRowsPerPass * kRowBytes,
                        rows[i] + (inside ? col + thread % 8 * 8 : 0), inside);
          }
        }
      }
      full.ArriveAfterCopies();
    }
  }
  CommitCopies();
  AwaitCopies<0>();
}

template <typename C, template <typename> class Consumer>
__global__ void __launch_bounds__(kTileThreads, 1)
    TiledGemmKernel(const __grid_constant__ TiledParams params) {
  extern __shared__ __align__(1024) std::byte tiled_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(tiled_shared);
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].Init(kWarpgroupThreads + (params.boxed ? 3 : 2));
    shared.empty[threadIdx.x].Init(kTileConsumerThreads / kWarpSize);
    FenceAsyncProxy();
  }
  __syncthreads();
  AdmitBeside(params.overlap);
  AwaitBeside(params.overlap);
  if (WarpgroupIndex() == 2) {
    ShrinkRegisters<72>();
    params.boxed ? Produce<C, true>(params, shared) : Produce<C, false>(params, shared);
  } else {
    GrowRegisters<216>();
    Consumer<C>(params, shared).Run();
    AwaitOthers();
  }
}

template <typename C, template <typename> class Consumer>
void LaunchTiled(Stream& stream, const Gemm& gemm, const Overlap& overlap) {
  if (stream.measuring()) return;
  // A box must not reach into the next group's columns.
  const int last_group = (gemm.weight.groups - 1) * gemm.x_group_stride;
  TiledParams params = {
      .boxes = UnitBoxes::Of(stream, gemm, C::kStrips / 2),
      .boxed = !gemm.routed() && (last_group == 0 || gemm.weight.cols % UnitCols(C::kElement) == 0),
      .gemm = gemm,
      .token_tiles = TokenTiles(gemm),
      .row_tiles = RowTiles(gemm, C::kN),
      .overlap = overlap};
  if (params.boxed)
    params.x = MapSwizzledBoxes(gemm.x.Cols(0, last_group + gemm.weight.cols), kTileTokens);
  stream.Launch(TiledGemmKernel<C, Consumer>,
                {.grid = dim3(std::min(params.token_tiles * params.row_tiles, stream.num_sms())),
                 .block = kTileThreads,
                 .shared_bytes = sizeof(typename C::Shared),
                 .stage = gemm.stage()},
                params);
}

}  // namespace hadal::gpu::sm90
