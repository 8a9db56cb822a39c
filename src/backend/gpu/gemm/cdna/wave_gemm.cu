// Experts, and products with many tokens, on whole wavefronts of AMD's CDNA 2 and 3.
//
// Work split: a block has eight wavefronts, and takes steps of 128 columns. A wavefront multiplies
// two strips, which in a gated product are the same one of the gate and of `up`, by all of the
// tile's tokens. Each lane reads 32 weights of a strip straight from memory, and decodes them.
// Where a tile has few tokens, several wavefronts share two strips and take their steps in turn.
//
// Speed: never measured. A block has 34 KB of shared memory, and relies on its eight wavefronts to
// hide the time of its loads.
#include <algorithm>

#include "backend/gpu/amd/waves.h"
#include "backend/gpu/gemm/block_scales.cuh"
#include "backend/gpu/gemm/cdna/kernels.h"
#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/sub_blocks.cuh"
#include "backend/gpu/gemm/tile_order.cuh"

#ifndef HADAL_HIP
#include "backend/gpu/emulated/cdna.cuh"
#endif

namespace hadal::gpu::cdna {
namespace {

using amd::kQuarterPairs;
using amd::kWavefrontLanes;
using amd::kWaveRows;
using amd::MatrixType;

#ifdef HADAL_HIP
using Chip = amd::Cdna;
constexpr int kWaveThreads = amd::kWarpThreads;  // As a launch counts them.
#else
using Chip = emulated::Cdna;
constexpr int kWaveThreads = kWavefrontLanes;
#endif
using Wave = amd::Waves<Chip>;

constexpr int kWaves = 8;
constexpr int kStepCols = 128;
constexpr int kStepPieces = kStepCols / 8;
constexpr int kMaxRuns = kTileTokens / kWaveRows;
constexpr int kPassRows = kWaves * kWavefrontLanes / kStepPieces;

struct Params {
  Gemm gemm;
  int splits;  // The wavefronts that share two strips.
  int token_tiles;
  int row_tiles;
  int book_start;
};

// [splits, kTileTokens / splits] rows. With one piece more, the same piece of eight tokens lies in
// eight different banks.
using Inputs = uint4[kTileTokens][kStepPieces + 1];

__device__ int WaveIndex() { return threadIdx.x / kWaveThreads; }

__device__ void Unpack(uint4 piece, uint32_t* words) {
  words[0] = piece.x, words[1] = piece.y, words[2] = piece.z, words[3] = piece.w;
}

// The lane's weights of one step, of 16 bits each. `power` is that of a block of E4M3.
template <MatrixType kType>
__device__ HADAL_INLINE void LoadWeights(const Params& params, const std::byte* units, int step,
                                         uint32_t power, uint32_t (&pairs)[kQuarterPairs]) {
  const PackedMatrix& matrix = params.gemm.weight;
  const int row = StoredRow(Wave::Row());
  const int quarter = Wave::Quarter();
  const std::byte* unit = units + step * matrix.unit_bytes;
  uint32_t words[8];
  if (kType == MatrixType::kF16 || matrix.element == Element::kBf16) {
    const int index = 2 * step + quarter / 2;  // A step is two units.
    if (index >= matrix.units_per_strip) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Unpack(*reinterpret_cast<const uint4*>(units + index * matrix.unit_bytes +
                                             PieceOffset(row, quarter % 2 * 4 + i)),
             pairs + 4 * i);
    }
  } else if (matrix.element == Element::kE4m3) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      Unpack(*reinterpret_cast<const uint4*>(unit + PieceOffset(row, 2 * quarter + i)),
             words + 4 * i);
#pragma unroll
    for (int i = 0; i < 8; ++i) BlockScales::Widen(words[i], power, pairs + 2 * i);
  } else if (matrix.element == Element::kE2m1) {
    Unpack(reinterpret_cast<const uint4*>(unit)[4 * row + quarter], words);
    const auto scale = static_cast<uint32_t>(unit[kE2m1ScalesOffset + 4 * row + quarter]);
#pragma unroll
    for (int i = 0; i < 4; ++i) WidenE2m1(words[i], scale, pairs + 4 * i);
  } else if constexpr (kType == MatrixType::kBf16) {
    VisitSubBlocks(matrix.format, [&](auto format) {
      SubBlockWeights<decltype(format)::value> weights;
      weights.Load(unit, Wave::Row(), quarter);
      weights.Widen(DeviceBook(params.book_start), pairs);
    });
  }
}

template <MatrixType kType>
class Block {
 public:
  __device__ Block(const Params& params, const Tile& tile)
      : params_(params),
        gemm_(params.gemm),
        tile_(tile),
        split_(WaveIndex() % params.splits),
        split_tokens_(kTileTokens / params.splits) {}

  // Over the first `cols` columns.
  __device__ HADAL_INLINE void Run(int cols) {
    const int steps = CeilDiv(cols, kStepCols);
    float sums[2][kMaxRuns][4] = {};
    BlockScales scales;
#pragma unroll 1
    for (int first = 0; first < steps; first += params_.splits) {
      uint4 pieces[kTileTokens / kPassRows];
#pragma unroll
      for (int pass = 0; pass < kTileTokens / kPassRows; ++pass)
        pieces[pass] = LoadInput(first, pass * kPassRows + Place() / kStepPieces, cols);
      const int step = first + split_;
      uint32_t powers[2] = {};
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) {
        if (gemm_.weight.element != Element::kE4m3 || step >= steps) continue;
        powers[strip] = BlockScales::PowerForWidening(scales.Adopt(
            strip, MatrixOf(strip).BlockScales(tile_.group, StripOf(strip))[step], sums));
      }
      uint32_t weights[2][kQuarterPairs] = {};
      // One copy of each format's code serves both strips.
#pragma unroll 1
      for (int strip = 0; strip < 2 && step < steps; ++strip) {
#pragma unroll
        for (int i = 0; i < kQuarterPairs; ++i) weights[0][i] = weights[1][i];
        LoadWeights<kType>(params_, MatrixOf(strip).Units(tile_.group, StripOf(strip)), step,
                           strip == 0 ? powers[0] : powers[1], weights[1]);
      }
      __syncthreads();  // Every wavefront has left the last step.
#pragma unroll
      for (int pass = 0; pass < kTileTokens / kPassRows; ++pass)
        SharedInputs()[pass * kPassRows + Place() / kStepPieces][Place() % kStepPieces] =
            pieces[pass];
      __syncthreads();
      Multiply(weights, sums);
    }
    const bool late = gemm_.weight.element == Element::kE4m3;
    Store(sums, late ? scales.FactorAfterWidening(0) : 1, late ? scales.FactorAfterWidening(1) : 1);
  }

 private:
  __device__ static Inputs& SharedInputs() { return *DynamicShared<Inputs>(); }
  __device__ static int Place() { return WaveIndex() * kWavefrontLanes + Chip::Lane(); }
  __device__ const PackedMatrix& MatrixOf(int strip) const {
    return strip == 1 && gemm_.gated() ? gemm_.up : gemm_.weight;
  }
  __device__ int StripOf(int which) const {
    const int pair = (tile_.row_tile * kWaves + WaveIndex()) / params_.splits;
    return gemm_.gated() ? pair : 2 * pair + which;
  }

  // The lane's piece of a row of Inputs; zeros where there is none.
  __device__ uint4 LoadInput(int first_step, int row, int cols) const {
    const int token = row & (split_tokens_ - 1);
    const int col =
        (first_step + row * params_.splits / kTileTokens) * kStepCols + Place() % kStepPieces * 8;
    if (token >= tile_.tokens || col >= cols) return {};
    const int32_t* x_rows = gemm_.routing.x_rows;
    const int source = gemm_.x.rows == 1   ? 0
                       : x_rows != nullptr ? x_rows[tile_.first_token + token]
                                           : tile_.first_token + token;
    const uint4 piece = *reinterpret_cast<const uint4*>(
        gemm_.x.Row<Bf16>(source) + tile_.io_group * gemm_.x_group_stride + col);
    if constexpr (kType == MatrixType::kBf16) return piece;
    float v[8];
    Unpack8(piece, v);
    return {PackF16(v[0], v[1]), PackF16(v[2], v[3]), PackF16(v[4], v[5]), PackF16(v[6], v[7])};
  }

  __device__ HADAL_INLINE void Multiply(const uint32_t (&weights)[2][kQuarterPairs],
                                        float (&sums)[2][kMaxRuns][4]) const {
#pragma unroll
    for (int run = 0; run < kMaxRuns; ++run) {
      if (run * kWaveRows >= tile_.tokens) continue;
      const uint4* row = SharedInputs()[split_ * split_tokens_ + run * kWaveRows + Wave::Row()];
      uint32_t inputs[kQuarterPairs];
#pragma unroll
      for (int i = 0; i < 4; ++i) Unpack(row[4 * Wave::Quarter() + i], inputs + 4 * i);
      Wave::Multiply<kType>(sums[0][run], weights[0], inputs);
      Wave::Multiply<kType>(sums[1][run], weights[1], inputs);
    }
  }

  // A run at a time, the first wavefront of each two strips adds up the sums of all that share
  // them.
  __device__ HADAL_INLINE void Store(const float (&sums)[2][kMaxRuns][4], float first_factor,
                                     float second_factor) const {
    auto* const parts = DynamicShared<float4[2]>() + Place();
#pragma unroll 1
    for (int first = 0; first < tile_.tokens; first += kWaveRows) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 2 * kMaxRuns; ++i) {
        if (i / 2 * kWaveRows != first) continue;
        const float* own = sums[i % 2][i / 2];
        const float by = i % 2 == 0 ? first_factor : second_factor;
        parts[0][i % 2] = {own[0] * by, own[1] * by, own[2] * by, own[3] * by};
      }
      __syncthreads();
      const int token = first + Wave::Row();
      if (split_ != 0 || token >= tile_.tokens) continue;
#pragma unroll 1
      for (int strip = 0; strip < (gemm_.gated() ? 1 : 2); ++strip) {
        const int row = StripOf(strip) * kStripRows + Wave::FirstSumRow();
        if (row >= gemm_.weight.rows) break;
        const auto total = [&](int which) {
          float4 sum = {};
          for (int split = 0; split < params_.splits; ++split) {
            const float4 part = parts[split * kWavefrontLanes][which];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
          }
          return FinishSums(MatrixOf(which), tile_.group, row, sum);
        };
        float4 values = total(strip);
        if (gemm_.gated()) values = SwiGlu(values, total(1), gemm_.swiglu_limit);
        StoreOutputs(gemm_, tile_.first_token + token, tile_.io_group, row, values);
      }
    }
  }

  const Params& params_;
  const Gemm& gemm_;
  const Tile tile_;
  const int split_;
  const int split_tokens_;
};

template <MatrixType kType>
__global__ void __launch_bounds__(kWaves* kWaveThreads)
    WaveGemmKernel(const __grid_constant__ Params params) {
  BeginKernel();
  const Gemm& gemm = params.gemm;
  const int2 place = PlaceInBands(blockIdx.x, params.token_tiles, params.row_tiles);
  const Tile tile = TileAt(gemm, place.x, place.y);
  if (tile.tokens == 0) return;
  int cols = gemm.weight.cols;
  // A tile's channels are the rows of its first product and the columns of its second.
  if (const int channels = gemm.routed() ? gemm.routing.tiles[place.x].channels : 0; channels > 0) {
    const int block_rows = kWaves / params.splits * kStripRows * (gemm.gated() ? 1 : 2);
    if (!gemm.gated() && !gemm.half_of_gated) {
      cols = channels;
    } else if (tile.row_tile * block_rows >= channels) {
      return;
    }
  }
  Block<kType>(params, tile).Run(cols);
}

// With few tokens the streaming kernel has the plain products, which it normalises and launches
// together.
bool TakesOnWaves(const Gemm& gemm, bool /*beside_routed*/) {
  if (gemm.parts > 1 || gemm.weight.element == Element::kSplitF32) return false;
  return gemm.routed() || gemm.x.rows > kMaxStreamedTokens;
}

void RunOnWaves(Stream& stream, std::span<const Gemm> gemms) {
  for (const Gemm& gemm : gemms) {
    const int tokens =
        gemm.routed() ? gemm.routing.capacity : std::min<int>(gemm.x.rows, kTileTokens);
    const int pairs = CeilDiv(gemm.weight.strips(), gemm.gated() ? 1 : 2);
    // Sums are split as for all of the op's tiles: see ExpertTiles::others.
    const int64_t waves = int64_t{TokenTiles(gemm) + gemm.routing.others} * pairs;
    int splits = 1;
    while (splits < kWaves && 2 * splits * RoundUp(tokens, kWaveRows) <= kTileTokens &&
           waves * splits < 2 * kWaves * stream.num_sms())
      splits *= 2;
    const Params params = {.gemm = gemm,
                           .splits = splits,
                           .token_tiles = TokenTiles(gemm),
                           .row_tiles = CeilDiv(pairs, kWaves / splits),
                           .book_start = BookRange::Of(gemm.weight).start};
    stream.Launch(gemm.weight.element == Element::kF16 ? WaveGemmKernel<MatrixType::kF16>
                                                       : WaveGemmKernel<MatrixType::kBf16>,
                  {.grid = dim3(params.token_tiles * params.row_tiles),
                   .block = kWaves * kWaveThreads,
                   .shared_bytes = sizeof(Inputs),
                   .stage = gemm.stage()},
                  params);
  }
}

}  // namespace

#ifndef __HIP_DEVICE_COMPILE__  // Clang would put the constant on the device too.
const ChipKernels kKernels = {
    .name = "CDNA", .checks_itself = true, .takes_gemm = TakesOnWaves, .run_gemms = RunOnWaves};
#endif

}  // namespace hadal::gpu::cdna
