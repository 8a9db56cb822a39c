// Many tokens times MXFP4 weights.
//
// Work split: only the 64-row operand of wgmma can come from registers, so here that is the
// weights, widened to BF16 on the way, and the tokens are the columns. A consumer warp has one
// strip in each half of a tile of 256 rows, and widens the next few columns while the last are
// multiplied.
//
// Speed: bound by the tensor cores, whose work follows the tile's tokens in steps of 32.

#include "backend/gpu/gemm/sm90/tiled.cuh"
#include "backend/gpu/gemm/sm90/tiled.h"

namespace hadal::gpu::sm90 {
namespace {

using Config = TiledConfig<Element::kE2m1, 256>;

constexpr int kUnitCols = UnitCols(Element::kE2m1);
constexpr int kUnitBytes = UnitBytes(Element::kE2m1);
constexpr int kHalfStrips = Config::kStrips / 2;
constexpr int kPanelSteps = 4;

// A lane widens 32 adjacent weights of a row, where wgmma expects it to hold every fourth pair. So
// the input's pairs are put in the same order: those of a unit, as 4 x 16, are transposed.
// `out` has `units` for each group, padded with zeros. The grid is [tokens, groups].
__global__ void ReorderInputKernel(const __grid_constant__ Gemm gemm, int units, uint4* out) {
  constexpr int kLanePairs = kMxfp4GroupSize / 2;
  BeginKernel();
  const auto* pairs = reinterpret_cast<const uint32_t*>(gemm.x.Row<Bf16>(blockIdx.x) +
                                                        blockIdx.y * gemm.x_group_stride);
  out += (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * units * kLanePairs;
  for (int piece = threadIdx.x; piece < units * kLanePairs; piece += blockDim.x) {
    const auto pair = [&](int lane) {
      const int index = piece / kLanePairs * kUnitCols / 2 + lane * kLanePairs + piece % kLanePairs;
      return 2 * index < gemm.weight.cols ? pairs[index] : 0;
    };
    out[piece] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// A lane's share of a unit: 32 weights of each of its two rows.
struct LaneWeights {
  __device__ explicit LaneWeights(const std::byte* unit) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int piece = row * kWarpSize + LaneIndex();
      words[row] = reinterpret_cast<const uint4*>(unit)[piece];
      scales[row] = static_cast<uint32_t>(unit[kE2m1ScalesOffset + piece]);
    }
  }

  // The operands that meet one panel of the input.
  __device__ void Widen(int panel, uint32_t (&operands)[kPanelSteps][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const uint4& all = words[row];
      const int word = 2 * panel + i / 2;
      uint32_t pairs[4];
      WidenE2m1(word == 0   ? all.x
                : word == 1 ? all.y
                : word == 2 ? all.z
                            : all.w,
                scales[row], pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) operands[i / 2 * 2 + j / 2][j % 2 * 2 + row] = pairs[j];
    }
  }

  uint4 words[2];
  uint32_t scales[2];
};

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const TiledParams& params, typename C::Shared& shared)
      : params_(params), gemm_(params.gemm), shared_(shared) {}

  __device__ void Run() {
    for (int work = blockIdx.x; work < params_.token_tiles * params_.row_tiles; work += gridDim.x) {
      const Tile tile = FindTile(params_, work);
      const int tokens = Uniform(tile.tokens);
      if (tokens > 96) {
        Multiply<128>(tile);
      } else if (tokens > 64) {
        Multiply<96>(tile);
      } else if (tokens > 32) {
        Multiply<64>(tile);
      } else if (tokens > 0) {
        Multiply<32>(tile);
      }
      __syncwarp();
    }
  }

 private:
  template <int kTokens>
  __device__ void Multiply(const Tile& tile) {
    float sums[2][kTokens / 2] = {};
    uint32_t operands[2][kPanelSteps][4];
    PinRegisters(sums[0]);
    PinRegisters(sums[1]);
#pragma unroll 1
    for (int unit = 0; unit < gemm_.weight.units_per_strip; ++unit, cursor_.Advance()) {
      shared_.full[cursor_.stage].Wait(cursor_.parity);
      const std::byte* first = shared_.weights(cursor_.stage) + WarpIndex() * kUnitBytes;
      const LaneWeights weights[2] = {LaneWeights(first),
                                      LaneWeights(first + kHalfStrips * kUnitBytes)};
      const uint64_t inputs = SwizzledOperand(shared_.inputs[cursor_.stage]);
#pragma unroll
      for (int turn = 0; turn < 4; ++turn) {
        const int half = turn % 2;
        const int panel = turn / 2;
        weights[half].Widen(panel, operands[half]);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          asm volatile("" : "+r"(operands[half][i / 4][i % 4])::"memory");
        BeginWgmma();
#pragma unroll
        for (int step = 0; step < kPanelSteps; ++step) {
          WgmmaBf16(sums[half], operands[half][step],
                    inputs + (panel * kTileTokens * kRowBytes + step * 32) / 16, true);
        }
        CommitWgmma();
        if (turn < 3) AwaitWgmma<1>();  // The other half's operands are free.
      }
      // With products in flight from one unit to the next, the assembler would serialise them all.
      AwaitWgmma<0>();
      __syncwarp();
      if (LaneIndex() == 0) shared_.empty[cursor_.stage].Arrive();
    }
    PinRegisters(sums[0]);
    PinRegisters(sums[1]);
    Store(tile, sums);
  }

  __device__ static float4 FinishQuad(const float* d) {
    const float4 quad = GatherQuad(d);
    return {quad.x * kE2m1SumFactor, quad.y * kE2m1SumFactor, quad.z * kE2m1SumFactor,
            quad.w * kE2m1SumFactor};
  }

  template <int kCount>
  __device__ void Store(const Tile& tile, const float (&sums)[2][kCount]) const {
    constexpr int kHalfRows = kHalfStrips * kStripRows;
    const int rows = gemm_.weight.rows;
    const int first_row = tile.row_tile * (gemm_.gated() ? kHalfRows : 2 * kHalfRows) +
                          WarpIndex() * kStripRows + QuadRow();
    const auto store = [&](int token, int row, float4 values) {
      if (token >= tile.tokens || row >= rows) return;
      StoreOutputs(gemm_, tile.first_token + token, tile.io_group, row, values);
    };
#pragma unroll
    for (int run = 0; run < kCount / 4; ++run) {
      const int token = 8 * run + QuadToken();
      const float4 first = FinishQuad(sums[0] + 4 * run);
      const float4 second = FinishQuad(sums[1] + 4 * run);
      store(token, first_row, gemm_.gated() ? SwiGlu(first, second, gemm_.swiglu_limit) : first);
      if (!gemm_.gated()) store(token, first_row + kHalfRows, second);
    }
  }

  const TiledParams& params_;
  const Gemm& gemm_;
  typename C::Shared& shared_;
  Cursor<C::kStages> cursor_;
};

}  // namespace

void Mxfp4Gemm(Stream& stream, const Gemm& gemm) {
  Scratch scratch(stream);
  const int units = gemm.weight.units_per_strip;
  const int cols = units * kUnitCols;
  const int groups = gemm.routed() || gemm.x_group_stride == 0 ? 1 : gemm.weight.groups;
  Gemm reordered = gemm;
  reordered.x = TakeActivations(scratch, gemm.x.rows, int64_t{groups} * cols);
  reordered.x_group_stride = groups == 1 ? 0 : cols;
  stream.Launch(ReorderInputKernel,
                {.grid = dim3(gemm.x.rows, groups), .block = dim3(std::min(cols / 4, 256))}, gemm,
                units, reordered.x.Row<uint4>(0));
  LaunchTiled<Config, Consumer>(stream, reordered, cols);
}

}  // namespace hadal::gpu::sm90
