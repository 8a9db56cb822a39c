// Work split: one persistent block for each SM walks the tiles (tile.cuh). A producer warpgroup
// gathers the tokens' rows with 16-byte copies and fetches the weights' units with bulk copies.
//
// Speed: bound by the tensor cores, or by reading weights when an expert has few tokens.

#include <algorithm>

#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/sm90/tile.cuh"
#include "backend/gpu/gemm/sm90/tiled.h"

namespace hadal::gpu::sm90 {
namespace {

template <Element kWeights, int kRows>
struct Config {
  static constexpr Element kElement = kWeights;
  static constexpr int kN = kRows;
  static constexpr int kStrips = kN / kStripRows;
  // Narrow weights are first widened to BF16 in shared memory.
  static constexpr bool kWidens = kElement == Element::kE4m3 || kElement == Element::kE2m1;
  static constexpr int kPanels = kWidens ? 2 : 1;  // Rows of 128 bytes that a unit's columns fill.
  static constexpr int kInputBytes = kPanels * kTileTokens * kRowBytes;
  static constexpr int kWeightBytes = kStrips * UnitBytes(kElement);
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

struct Params {
  Gemm gemm;
  int token_tiles;
  int row_tiles;
};

#if HADAL_SM90

__device__ Tile FindTile(const Params& params, int work) {
  const int2 place = PlaceInBands(work, params.token_tiles, params.row_tiles);
  return TileAt(params.gemm, place.x, place.y);
}

template <typename C>
__device__ void Produce(const Params& params, typename C::Shared& shared) {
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

    // The warpgroup's waves share out the strips, since bulk copies issue one at a time.
    const int slot = thread % kWaveSize * 4 + thread / kWaveSize;
    const int tile_strips = gemm.gated() ? C::kStrips / 2 : C::kStrips;
    const PackedMatrix& matrix = gemm.gated() && slot >= tile_strips ? gemm.up : gemm.weight;
    const int strip = matrix.Strip(tile.group, tile.row_tile * tile_strips + slot % tile_strips);
    const std::byte* units = matrix.Units(strip);
    const float* scales = matrix.BlockScales(strip);

    for (int unit = 0; unit < gemm.weight.units_per_strip; ++unit, cursor.Advance()) {
      shared.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Barrier& full = shared.full[cursor.stage];
      if (slot < C::kStrips) {
        constexpr int kBytes = UnitBytes(C::kElement);
        full.ArriveExpecting(kBytes);
        CopyBulk(shared.weights(cursor.stage) + slot * kBytes, units + unit * kBytes, kBytes, full);
        if (C::kElement == Element::kE4m3 && slot % (C::kStrips / 2) == 0) {
          CopyAsync4(&shared.scales[cursor.stage][slot / (C::kStrips / 2)], scales + unit);
        }
      }
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        const int col = (unit * C::kPanels + panel) * (kRowBytes / 2) + thread % 8 * 8;
        const bool inside = col < gemm.weight.cols;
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

// Both consumer warpgroups turn a stage's weights into two panels of BF16.
template <typename C>
__device__ void Widen(const std::byte* weights, const float* scales, std::byte* widened) {
  const auto store = [&](int row, int piece, const uint32_t* pairs) {
    *reinterpret_cast<uint4*>(widened + piece / 8 * C::kN * kRowBytes +
                              PieceOffset(row, piece % 8)) = {pairs[0], pairs[1], pairs[2],
                                                              pairs[3]};
  };
  static_assert(C::kStrips * kWaveSize == kTileConsumerThreads, "one wave for each strip");
  const std::byte* unit = weights + WaveIndex() * UnitBytes(C::kElement);
  const int first_row = WaveIndex() * kStripRows;
  const int lane = LaneIndex();
  if constexpr (C::kElement == Element::kE2m1) {
    const int piece = lane / 16 * 2 + lane % 2;  // Eight lanes then store to eight banks.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * 8 + lane / 2 % 8;
      const uint4 packed = reinterpret_cast<const uint4*>(unit)[row * 4 + piece];
      const auto scale = static_cast<uint32_t>(unit[kE2m1ScalesOffset + row * 4 + piece]);
      const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pairs[4];
        WidenE2m1(words[i], scale, pairs);
        store(first_row + row, piece * 4 + i, pairs);
      }
    }
  } else {
    const float scale = scales[WaveIndex() / (C::kStrips / 2)];
    const int row = lane % kStripRows;
#pragma unroll
    for (int piece = lane / kStripRows, pass = 0; pass < 4; ++pass, piece += 2) {
      const uint4 packed = *reinterpret_cast<const uint4*>(unit + PieceOffset(row, piece));
      const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
      uint32_t pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 pair = UnpackE4m3(words[i / 2] >> (i % 2 * 16));
        pairs[i] = PackBf16(pair.x * scale, pair.y * scale);
      }
      store(first_row + row, piece * 2, pairs);
      store(first_row + row, piece * 2 + 1, pairs + 4);
    }
  }
}

// Starts the products of one unit's columns.
template <typename C>
__device__ void IssueUnit(float (&d)[C::kN / 2], const std::byte* inputs,
                          const std::byte* weights) {
  const uint64_t first_a = SwizzledOperand(inputs);
  const uint64_t first_b = SwizzledOperand(weights);
  PinRegisters(d);
  BeginWgmma();
#pragma unroll
  for (int step = 0; step < C::kPanels * 4; ++step) {
    // A descriptor counts in 16 bytes.
    const uint64_t a = first_a + (step / 4 * kTileTokens * kRowBytes + step % 4 * 32) / 16;
    const uint64_t b = first_b + (step / 4 * C::kN * kRowBytes + step % 4 * 32) / 16;
    if constexpr (C::kElement == Element::kF16) {
      WgmmaF16(d, a, b, true);
    } else {
      WgmmaBf16(d, a, b, true);
    }
  }
  CommitWgmma();
}

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Params& params, typename C::Shared& shared)
      : params_(params), gemm_(params.gemm), shared_(shared), warpgroup_(WarpgroupIndex()) {}

  __device__ void Run() {
    for (int work = blockIdx.x; work < params_.token_tiles * params_.row_tiles; work += gridDim.x) {
      const Tile tile = FindTile(params_, work);
      if (tile.tokens == 0) continue;
      if (warpgroup_ * kWarpgroupTokens >= tile.tokens) {
        Idle();
        continue;
      }
      float sums[C::kN / 2] = {};
      Multiply(sums);
      StoreTile<C::kWidens>(gemm_, tile, sums);
    }
  }

 private:
  __device__ const std::byte* Inputs() const {
    return shared_.inputs[cursor_.stage] + warpgroup_ * kWarpgroupTokens * kRowBytes;
  }

  __device__ void Release(int stage) {
    __syncwarp();
    if (LaneIndex() == 0) shared_.empty[stage].Arrive();
  }

  // Waits for the stage and returns its weights. If they are widened, SyncNamed must follow, after
  // this warpgroup's previous wgmma has ended: the buffer that it read is written next.
  __device__ const std::byte* AwaitWeights() {
    shared_.full[cursor_.stage].Wait(cursor_.parity);
    if constexpr (!C::kWidens) return shared_.weights(cursor_.stage);
    std::byte* widened = shared_.widened(turn_ ^= 1);
    if constexpr (C::kWidens)
      Widen<C>(shared_.weights(cursor_.stage), shared_.scales[cursor_.stage], widened);
    FenceAsyncProxy();
    return widened;
  }

  // A warpgroup without tokens keeps the pipeline going.
  __device__ void Idle() {
    for (int unit = 0; unit < gemm_.weight.units_per_strip; ++unit, cursor_.Advance()) {
      AwaitWeights();
      if constexpr (C::kWidens) SyncNamed(1, kTileConsumerThreads);
      Release(cursor_.stage);
    }
  }

  __device__ void Multiply(float (&sums)[C::kN / 2]) {
    int previous = 0;
    for (int unit = 0; unit < gemm_.weight.units_per_strip; ++unit, cursor_.Advance()) {
      const std::byte* weights = AwaitWeights();
      if constexpr (C::kWidens) {
        AwaitWgmma<0>();
        SyncNamed(1, kTileConsumerThreads);
      }
      IssueUnit<C>(sums, Inputs(), weights);
      if constexpr (!C::kWidens) AwaitWgmma<1>();
      if (unit > 0) Release(previous);
      previous = cursor_.stage;
    }
    AwaitWgmma<0>();
    PinRegisters(sums);
    Release(previous);
  }

  const Params& params_;
  const Gemm& gemm_;
  typename C::Shared& shared_;
  const int warpgroup_;
  Cursor<C::kStages> cursor_;
  int turn_ = 0;
};

#endif  // HADAL_SM90

template <typename C>
__global__ void __launch_bounds__(kTileThreads, 1)
    TiledGemmKernel(const __grid_constant__ Params params) {
#if HADAL_SM90
  extern __shared__ __align__(1024) std::byte tiled_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(tiled_shared);
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].Init(kWarpgroupThreads + C::kStrips);
    shared.empty[threadIdx.x].Init(kTileConsumerThreads / kWaveSize);
    FenceAsyncProxy();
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
#endif
}

// One thread for each eight values. Bound by memory.
__global__ void ConvertToF16Kernel(Tensor x, uint4* out) {
  BeginKernel();
  for (int col = 8 * threadIdx.x; col < x.cols; col += 8 * blockDim.x) {
    float v[8];
    Load8(x.Row<Bf16>(blockIdx.x) + col, v);
    out[(blockIdx.x * x.cols + col) / 8] = {PackF16(v[0], v[1]), PackF16(v[2], v[3]),
                                            PackF16(v[4], v[5]), PackF16(v[6], v[7])};
  }
}

template <Element kElement, int kN>
void Launch(Stream& stream, const Gemm& gemm) {
  using C = Config<kElement, kN>;
  const Params params = {gemm, TokenTiles(gemm), RowTiles(gemm, kN)};
  stream.Launch(TiledGemmKernel<C>,
                {.grid = dim3(std::min(params.token_tiles * params.row_tiles, stream.num_sms())),
                 .block = kTileThreads,
                 .shared_bytes = sizeof(typename C::Shared),
                 .stage = gemm.stage()},
                params);
}

}  // namespace

Tensor ConvertToF16(Stream& stream, Scratch& scratch, const Tensor& x) {
  uint4* out = scratch.Take<uint4>(x.rows * x.cols / 8);
  stream.Launch(ConvertToF16Kernel, {.grid = dim3(x.rows), .block = 256}, x, out);
  return Tensor::Dense(out, DType::kF16, x.rows, x.cols);
}

void TiledGemm(Stream& stream, const Gemm& gemm) {
  using enum Element;
  if (gemm.weight.element == kF16) return Launch<kF16, 128>(stream, gemm);
  if (gemm.weight.element == kE4m3) return Launch<kE4m3, 128>(stream, gemm);
  if (gemm.weight.element == kE2m1) return Launch<kE2m1, 128>(stream, gemm);
  const int width = ChooseWidth(gemm, TokenTiles(gemm), 64, stream.num_sms());
  if (width == 64) return Launch<kBf16, 64>(stream, gemm);
  if (width == 128) return Launch<kBf16, 128>(stream, gemm);
  Launch<kBf16, 256>(stream, gemm);
}

}  // namespace hadal::gpu::sm90
