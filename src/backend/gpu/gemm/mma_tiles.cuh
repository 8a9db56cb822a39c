// The frame of the kernels for many tokens on mma.sync, which differ in their Arithmetic.
//
// Work split: a block takes 128 tokens by 128 rows, in steps of 128 bytes of each. A warp
// multiplies two strips, which in a gated product are the same one of the gate and of `up`, by
// every other run of 16 tokens. Weights that the instruction cannot take are first widened in
// shared memory, each strip by one warp.
//
// Speed: bound by the tensor cores. A block fits the 99 KB of a workstation's card.
#pragma once

#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/sub_blocks.cuh"
#include "backend/gpu/gemm/tile_order.cuh"

namespace hadal::gpu::tiles {

inline constexpr int kStrips = 8;
inline constexpr int kRows = kStrips * kStripRows;
inline constexpr int kThreads = kStrips * kWarpSize;
inline constexpr int kStages = 3;
inline constexpr int kStripBytes = kStripRows * kRowBytes;
inline constexpr int kSlotBytes = blocks::kLargestUnitBytes;
inline constexpr int kWarpRuns = kTileTokens / 2 / 8;  // Of eight tokens.

struct Params {
  Gemm gemm;
  // The input as the instruction takes it. It is read as zero from `group_bytes` of a group on.
  const std::byte* x;
  int64_t row_bytes;
  int group_stride_bytes;
  int group_bytes;
  const float* x_scales;  // With Arithmetic::kScaled: [rows, steps].
  int token_tiles;
  int row_tiles;
  BookRange book;
};

// Rows of 128 bytes with their pieces shuffled, like those of a unit.
using Panel = std::byte[kRows * kRowBytes];

template <typename Arithmetic>
struct Shared {
  Panel inputs[kStages];
  // A panel for each stage. Or those of one widened unit, and then each strip's next unit.
  std::byte weights[Arithmetic::kWidenedSteps == 0
                        ? kStages * sizeof(Panel)
                        : Arithmetic::kWidenedSteps * sizeof(Panel) + kStrips * kSlotBytes];
  float scales[kStages]
              [Arithmetic::kScaled ? kTileTokens + kRows : 1];  // The tokens', then the rows'.
};

// An Arithmetic has
//   kScaled         each step's products are multiplied by a scale of their row and of their token
//   kWidenedSteps   the panels that Widen makes of a unit; 0 if a unit is a panel as it is
//   Widen(params, unit, its strip in the first panel, its rows' scales)
//                   a whole warp calls it. A unit of kE4m3 has its scale after it
//   Mma             like MmaBf16
template <typename Arithmetic>
class Block {
 public:
  __device__ Block(const Params& params, const Tile& tile)
      : params_(params),
        gemm_(params.gemm),
        tile_(tile),
        shared_(*DynamicShared<Shared<Arithmetic>>()),
        steps_(gemm_.weight.units_per_strip * (kWidens ? Arithmetic::kWidenedSteps : 1)) {
    const PackedMatrix& matrix = gemm_.gated() && WarpIndex() % 2 == 1 ? gemm_.up : gemm_.weight;
    units_ = matrix.Units(tile.group, StripOf(WarpIndex()));
    block_scales_ = matrix.BlockScales(tile.group, StripOf(WarpIndex()));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kThreads / 8 + threadIdx.x / 8;
      const int row = tile.first_token + token;
      x_rows_[pass] = token >= tile.tokens              ? -1
                      : gemm_.routing.x_rows != nullptr ? gemm_.routing.x_rows[row]
                                                        : row;
    }
  }

  __device__ HADAL_INLINE void Run() {
    float sums[2][kWarpRuns][4] = {};
    if constexpr (kWidens) FetchUnit(0, NextUnit());
    for (int step = 0; step < kStages - 1; ++step) FetchStep(step);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      AwaitCopies<kStages - 2>();
      __syncthreads();  // This step is here, and every warp has left the last.
      const std::byte* weights =
          shared_.weights + step % (kWidens ? Arithmetic::kWidenedSteps : kStages) * sizeof(Panel);
      const bool widens = kWidens && weights == shared_.weights;
      if constexpr (kWidens) {
        if (widens) WidenUnit(step / Arithmetic::kWidenedSteps, step);
      }
      FetchStep(step + kStages - 1);
      if (widens) __syncthreads();
      Multiply(weights, step % kStages, sums);
    }
    Store(sums);
  }

 private:
  static constexpr bool kWidens = Arithmetic::kWidenedSteps > 0;
  static constexpr int kPasses = kTileTokens * 8 / kThreads;

  __device__ int StripOf(int place) const {
    return gemm_.gated() ? tile_.row_tile * kStrips / 2 + place / 2
                         : tile_.row_tile * kStrips + place;
  }
  __device__ int FirstToken(int run) const {
    return run / 2 * 32 + WarpIndex() / 4 * 16 + run % 2 * 8;
  }
  __device__ std::byte* NextUnit() const {
    return shared_.weights + Arithmetic::kWidenedSteps * sizeof(Panel) + WarpIndex() * kSlotBytes;
  }
  __device__ float* RowScales(int step) const {
    return Arithmetic::kScaled
               ? shared_.scales[step % kStages] + kTileTokens + WarpIndex() * kStripRows
               : nullptr;
  }

  __device__ void FetchUnit(int index, std::byte* target) const {
    const int bytes = kWidens ? gemm_.weight.unit_bytes : kStripBytes;
#pragma unroll
    for (int first = 0; first < kSlotBytes; first += 16 * kWarpSize) {
      const int at = first + 16 * LaneIndex();
      if (at < bytes) CopyAsync16(target + at, units_ + index * bytes + at);
    }
    if (kWidens && gemm_.weight.element == Element::kE4m3 && LaneIndex() == 0) {
      CopyAsync4(target + kStripBytes, block_scales_ + index);
    }
  }

  // Commits one group of copies, empty past the end.
  __device__ void FetchStep(int step) const {
    if (step < steps_) {
      const int stage = step % kStages;
      const int at = step * kRowBytes + threadIdx.x % 8 * 16;
      const std::byte* x = params_.x + tile_.io_group * params_.group_stride_bytes;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (x_rows_[pass] < 0) continue;  // Stale rows reach only outputs that are not stored.
        const int token = pass * kThreads / 8 + threadIdx.x / 8;
        const bool inside = at < params_.group_bytes;
        CopyAsync16(shared_.inputs[stage] + PieceOffset(token, threadIdx.x % 8),
                    x + x_rows_[pass] * params_.row_bytes + (inside ? at : 0), inside);
        if constexpr (Arithmetic::kScaled) {
          if (threadIdx.x % 8 == 0)
            CopyAsync4(&shared_.scales[stage][token],
                       params_.x_scales + int64_t{x_rows_[pass]} * steps_ + step);
        }
      }
      if constexpr (!kWidens) {
        FetchUnit(step, shared_.weights + stage * sizeof(Panel) + WarpIndex() * kStripBytes);
        if (Arithmetic::kScaled && LaneIndex() < kStripRows)
          CopyAsync4(RowScales(step) + LaneIndex(), block_scales_ + step);
      }
    }
    CommitCopies();
  }

  // The next unit gets a group of copies of its own, so that it is here by the next step.
  __device__ HADAL_INLINE void WidenUnit(int index, int step) const {
    Arithmetic::Widen(params_, NextUnit(), shared_.weights + WarpIndex() * kStripBytes,
                      RowScales(step));
    __syncwarp();
    if (index + 1 < gemm_.weight.units_per_strip) FetchUnit(index + 1, NextUnit());
    CommitCopies();
  }

  __device__ HADAL_INLINE void Multiply(const std::byte* weights, int stage,
                                        float (&sums)[2][kWarpRuns][4]) const {
    const int first_row = WarpIndex() % 4 * 2 * kStripRows;
    uint32_t a[2][4][4];
    float row_scales[2][2];
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const int row = first_row + strip * kStripRows;
#pragma unroll
      for (int k = 0; k < 4; ++k)
        LoadMatrices(a[strip][k],
                     weights + PieceOffset(row + LaneIndex() % 16, 2 * k + LaneIndex() / 16));
      if constexpr (Arithmetic::kScaled) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          row_scales[strip][half] =
              shared_.scales[stage][kTileTokens + row + half * 8 + LaneIndex() / 4];
      }
    }
#pragma unroll
    for (int run = 0; run < kWarpRuns; ++run) {
      if (run % 2 == 0 && FirstToken(run) >= tile_.tokens) break;
      uint32_t b[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        LoadMatrices(b[half], shared_.inputs[stage] + PieceOffset(FirstToken(run) + LaneIndex() % 8,
                                                                  4 * half + LaneIndex() / 8));
      }
      float unscaled[2][4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int strip = 0; strip < 2; ++strip) {
          Arithmetic::Mma(Arithmetic::kScaled ? unscaled[strip] : sums[strip][run], a[strip][k],
                          b[k / 2][k % 2 * 2], b[k / 2][k % 2 * 2 + 1]);
        }
      }
      if constexpr (Arithmetic::kScaled) {
        const float2 token_scales = *reinterpret_cast<const float2*>(
            &shared_.scales[stage][FirstToken(run) + LaneIndex() % 4 * 2]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          sums[i / 4][run][i % 4] +=
              unscaled[i / 4][i % 4] *
              (row_scales[i / 4][i / 2 % 2] * (i % 2 == 0 ? token_scales.x : token_scales.y));
        }
      }
    }
  }

  __device__ HADAL_INLINE void Store(const float (&sums)[2][kWarpRuns][4]) const {
    const int rows[2] = {StripOf(WarpIndex() % 4 * 2) * kStripRows + QuadRow(),
                         StripOf(WarpIndex() % 4 * 2 + 1) * kStripRows + QuadRow()};
#pragma unroll
    for (int run = 0; run < kWarpRuns; ++run) {
      const float4 quads[2] = {GatherQuad(sums[0][run]), GatherQuad(sums[1][run])};
      const int token = FirstToken(run) + QuadToken();
#pragma unroll 1
      for (int strip = 0; strip < (gemm_.gated() ? 1 : 2); ++strip) {
        const int row = strip == 0 ? rows[0] : rows[1];
        if (token >= tile_.tokens || row >= gemm_.weight.rows) break;
        float4 values =
            FinishSums(gemm_.weight, tile_.group, row, strip == 0 ? quads[0] : quads[1]);
        if (gemm_.gated())
          values =
              SwiGlu(values, FinishSums(gemm_.up, tile_.group, row, quads[1]), gemm_.swiglu_limit);
        StoreOutputs(gemm_, tile_.first_token + token, tile_.io_group, row, values);
      }
    }
  }

  const Params& params_;
  const Gemm& gemm_;
  const Tile tile_;
  Shared<Arithmetic>& shared_;
  const int steps_;
  const std::byte* units_;  // These two are of the strip that this warp fetches.
  const float* block_scales_;
  int x_rows_[kPasses];
};

template <typename Arithmetic>
__global__ void __launch_bounds__(kThreads, Arithmetic::kScaled ? 1 : 2)
    MmaTilesKernel(const __grid_constant__ Params params) {
  BeginKernel();
  const int2 place = PlaceInBands(blockIdx.x, params.token_tiles, params.row_tiles);
  const Tile tile = TileAt(params.gemm, place.x, place.y);
  if (tile.tokens > 0) Block<Arithmetic>(params, tile).Run();
}

// `params` needs only the product and its input.
template <typename Arithmetic>
void Launch(Stream& stream, Params params) {
  static_assert(sizeof(Shared<Arithmetic>) <= 99 << 10);
  params.token_tiles = TokenTiles(params.gemm);
  params.row_tiles = RowTiles(params.gemm, kRows);
  params.book = BookRange::Of(params.gemm.weight);
  stream.Launch(MmaTilesKernel<Arithmetic>,
                {.grid = dim3(params.token_tiles * params.row_tiles),
                 .block = kThreads,
                 .shared_bytes = sizeof(Shared<Arithmetic>),
                 .stage = params.gemm.stage()},
                params);
}

}  // namespace hadal::gpu::tiles
