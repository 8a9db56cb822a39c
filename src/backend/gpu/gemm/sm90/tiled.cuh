// The frame of the kernels for many 16-bit tokens, which differ in how they multiply.
//
// One persistent block for each SM walks the tiles (tile.cuh). A producer warpgroup gathers the
// tokens' rows with 16-byte copies and fetches the weights' units with bulk copies.
#pragma once

#include <algorithm>

#include "backend/gpu/gemm/sm90/tile.cuh"
#include "backend/gpu/gemm/sub_blocks.cuh"

namespace hadal::gpu::sm90 {

template <Element kWeights, int kRows>
struct TiledConfig {
  static constexpr Element kElement = kWeights;
  static constexpr int kN = kRows;
  static constexpr int kStrips = kN / kStripRows;
  static constexpr bool kSubBlocks = kElement == Element::kBlocks;  // It stands for kE4m3Small too.
  static constexpr bool kWidens =
      kElement == Element::kE4m3 || kSubBlocks;  // To BF16, in shared memory.
  static constexpr int kSlotBytes = kSubBlocks ? blocks::kLargestUnitBytes : UnitBytes(kElement);
  static constexpr int kBookBytes = kSubBlocks ? kMaxBookBytes : 0;
  // Rows of 128 bytes that a token's share of a unit fills.
  static constexpr int kPanels = UnitCols(kElement) * 2 / kRowBytes;
  static constexpr int kInputBytes = kPanels * kTileTokens * kRowBytes;
  static constexpr int kWeightBytes = kStrips * kSlotBytes;
  static constexpr int kWidenedBytes = kWidens ? kPanels * kN * kRowBytes : 0;
  static constexpr int kScales = 2;  // Of the two halves of E4M3 weights.
  static constexpr int kStageBytes = kInputBytes + kWeightBytes + 4 * kScales + 2 * sizeof(Barrier);
  static constexpr int kStages =
      std::min(8, (kSharedLimit - 2 * kWidenedBytes - kBookBytes) / kStageBytes);

  struct Shared {
    std::byte inputs[kStages][kInputBytes];
    std::byte widened_then_weights[2 * kWidenedBytes + kStages * kWeightBytes + kBookBytes];
    Barrier full[kStages];
    Barrier empty[kStages];
    float scales[kStages][kScales];

    __device__ std::byte* widened(int turn) { return widened_then_weights + turn * kWidenedBytes; }
    __device__ std::byte* weights(int stage) { return widened(2) + stage * kWeightBytes; }
    __device__ uint32_t* book() { return reinterpret_cast<uint32_t*>(weights(kStages)); }
  };
  static_assert(sizeof(Shared) <= kSharedLimit);
};

struct TiledParams {
  Gemm gemm;
  int input_cols;  // Of a group. Later ones read as zero.
  int token_tiles;
  int row_tiles;
  BookRange book;
};

__device__ inline Tile FindTile(const TiledParams& params, int work) {
  const int2 place = PlaceInBands(work, params.token_tiles, params.row_tiles);
  return TileAt(params.gemm, place.x, place.y);
}

template <typename C>
__device__ void Produce(const TiledParams& params, typename C::Shared& shared) {
  constexpr int kRowsPerPass = kWarpgroupThreads / 8;
  const Gemm& gemm = params.gemm;
  const int thread = threadIdx.x - kTileConsumerThreads;
  Cursor<C::kStages> cursor;
  for (int work = blockIdx.x; work < params.token_tiles * params.row_tiles; work += gridDim.x) {
    const Tile tile = FindTile(params, work);
    if (tile.tokens == 0) continue;
    const auto source_row = [&](int token) {
      if (token >= tile.tokens) return -1;
      const int row = tile.first_token + token;
      return gemm.routing.x_rows != nullptr ? gemm.routing.x_rows[row] : row;
    };
    int rows[kTileTokens / kRowsPerPass];
#pragma unroll
    for (int i = 0; i < kTileTokens / kRowsPerPass; ++i)
      rows[i] = source_row(i * kRowsPerPass + thread / 8);
    const Bf16* x = gemm.x.Row<Bf16>(0) + tile.io_group * gemm.x_group_stride;

    // The warpgroup's warps share out the strips, since bulk copies issue one at a time.
    const int slot = thread % kWarpSize * 4 + thread / kWarpSize;
    const int tile_strips = gemm.gated() ? C::kStrips / 2 : C::kStrips;
    const PackedMatrix& matrix = gemm.gated() && slot >= tile_strips ? gemm.up : gemm.weight;
    const int strip = tile.row_tile * tile_strips + slot % tile_strips;
    const std::byte* units = matrix.Units(tile.group, strip);
    const float* scales = matrix.BlockScales(tile.group, strip);

    for (int unit = 0; unit < gemm.weight.units_per_strip; ++unit, cursor.Advance()) {
      shared.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Barrier& full = shared.full[cursor.stage];
      if (slot < C::kStrips) {
        const int bytes = C::kSubBlocks ? gemm.weight.unit_bytes : C::kSlotBytes;
        full.ArriveExpecting(bytes);
        CopyBulk(shared.weights(cursor.stage) + slot * C::kSlotBytes, units + unit * bytes, bytes,
                 full);
        if (C::kElement == Element::kE4m3 && slot % (C::kStrips / 2) == 0) {
          CopyAsync4(&shared.scales[cursor.stage][slot / (C::kStrips / 2)], scales + unit);
        }
      }
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        const int col = (unit * C::kPanels + panel) * (kRowBytes / 2) + thread % 8 * 8;
        const bool inside = col < params.input_cols;
        std::byte* target = shared.inputs[cursor.stage] + panel * kTileTokens * kRowBytes +
                            PieceOffset(thread / 8, thread % 8);
#pragma unroll
        for (int i = 0; i < kTileTokens / kRowsPerPass; ++i) {
          if (rows[i] < 0) continue;  // Stale rows reach only outputs that are not stored.
          CopyAsync16(target + i * kRowsPerPass * kRowBytes,
                      x + rows[i] * gemm.x.stride + (inside ? col : 0), inside);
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
    shared.full[threadIdx.x].Init(kWarpgroupThreads + C::kStrips);
    shared.empty[threadIdx.x].Init(kTileConsumerThreads / kWarpSize);
    FenceAsyncProxy();
  }
  if constexpr (C::kSubBlocks) {
    params.book.CopyTo(shared.book());
    CommitCopies();
    AwaitCopies<0>();
  }
  __syncthreads();
  BeginKernel();
  if (threadIdx.x >= kTileConsumerThreads) {
    ShrinkRegisters<72>();
    Produce<C>(params, shared);
  } else {
    GrowRegisters<216>();
    Consumer<C>(params, shared).Run();
  }
}

template <typename C, template <typename> class Consumer>
void LaunchTiled(Stream& stream, const Gemm& gemm, int input_cols) {
  const TiledParams params = {gemm, input_cols, TokenTiles(gemm), RowTiles(gemm, C::kN),
                              BookRange::Of(gemm.weight)};
  stream.Launch(TiledGemmKernel<C, Consumer>,
                {.grid = dim3(std::min(params.token_tiles * params.row_tiles, stream.num_sms())),
                 .block = kTileThreads,
                 .shared_bytes = sizeof(typename C::Shared),
                 .stage = gemm.stage()},
                params);
}

}  // namespace hadal::gpu::sm90
