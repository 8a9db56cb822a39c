// Work split: one persistent block for each SM walks tiles of 128 tokens by kN weight rows. A
// producer warpgroup gathers the tokens' rows with 16-byte copies and fetches the weights' units
// with bulk copies. Two consumer warpgroups multiply 64 tokens each. In a gated product the first
// half of a tile's rows is the gate and the second half the same rows of `up`, so one thread holds
// both.
//
// Speed: bound by the tensor cores, or by reading weights when an expert has few tokens.

#include <algorithm>

#include "backend/gpu/core/cache_policy.cuh"
#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/sm90/tiled.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kWarpgroupTokens = kTileTokens / 2;
constexpr int kSharedLimit = 227 << 10;
constexpr int kBandTiles = 8;  // Token tiles that walk the weights together, to share them in L2.

template <Element kWeights, Operand kInput, int kRows>
struct Config {
  static constexpr Element kElement = kWeights;
  static constexpr Operand kOperand = kInput;
  static constexpr int kN = kRows;
  static constexpr int kStrips = kN / kStripRows;
  // Narrow weights that meet BF16 inputs are first widened in shared memory.
  static constexpr bool kWidens = kOperand == Operand::kBf16 && kElement != Element::kBf16;
  static constexpr int kPanels = kWidens ? 2 : 1;  // Rows of 128 bytes that a unit's columns fill.
  static constexpr int kInputBytes = kPanels * kTileTokens * kRowBytes;
  static constexpr int kWeightBytes = kStrips * UnitBytes(kElement);
  static constexpr int kWidenedBytes = kWidens ? kPanels * kN * kRowBytes : 0;
  // A stage's scales: the two halves of the weights, then the tokens'.
  static constexpr int kScales = kOperand == Operand::kE4m3 ? 2 + kTileTokens : 2;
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
  TiledInput input;
  int token_tiles;  // Of all groups or experts.
  int row_tiles;
};

#if HADAL_SM90

struct Tile {
  int group;
  int io_group;  // Selects the columns of input and output.
  int first_token;
  int tokens;
  int row_tile;
};

__device__ Tile FindTile(const Params& params, int work) {
  const int band = work / (kBandTiles * params.row_tiles) * kBandTiles;
  const int height = min(kBandTiles, params.token_tiles - band);
  const int inside = work - band * params.row_tiles;
  const int index = band + inside % height;
  if (params.gemm.routed()) {
    const ExpertTile tile = params.gemm.routing.tiles[index];
    return {tile.expert, 0, tile.first_row, tile.rows, inside / height};
  }
  const int tokens = params.gemm.x.rows;
  const int group = index / CeilDiv(tokens, kTileTokens);
  const int first = index % CeilDiv(tokens, kTileTokens) * kTileTokens;
  return {group, group, first, min(kTileTokens, tokens - first), inside / height};
}

template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

template <typename C>
__device__ void Produce(const Params& params, typename C::Shared& shared) {
  constexpr int kRowsPerPass = kWarpgroupThreads / 8;
  constexpr int kValueBytes = C::kOperand == Operand::kE4m3 ? 1 : 2;
  const Gemm& gemm = params.gemm;
  const int thread = threadIdx.x - kConsumerThreads;
  // Converted E4M3 rows are padded to whole units.
  const int row_bytes = kValueBytes == 1 ? INT32_MAX : gemm.weight.cols * kValueBytes;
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
    const int own_row = C::kOperand == Operand::kE4m3 ? source_row(thread) : -1;
    const std::byte* x = params.input.data + tile.io_group * gemm.x_group_stride * kValueBytes;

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
        const int byte = (unit * C::kPanels + panel) * kRowBytes + thread % 8 * 16;
        const bool inside = byte < row_bytes;
        std::byte* target = shared.inputs[cursor.stage] + panel * kTileTokens * kRowBytes +
                            PieceOffset(thread / 8, thread % 8);
#pragma unroll
        for (int i = 0; i < kTileTokens / kRowsPerPass; ++i) {
          if (rows[i] < 0) continue;  // Stale rows reach only outputs that are not stored.
          CopyAsync16(target + i * kRowsPerPass * kRowBytes,
                      x + rows[i] * params.input.stride_bytes + (inside ? byte : 0), inside);
        }
      }
      if constexpr (C::kOperand == Operand::kE4m3) {
        if (own_row >= 0) {
          CopyAsync4(&shared.scales[cursor.stage][2 + thread],
                     params.input.scales + unit * gemm.x.rows + own_row);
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
  static_assert(C::kStrips * kWaveSize == kConsumerThreads, "one wave for each strip");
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
__device__ void IssueUnit(float (&d)[C::kN / 2], const std::byte* inputs, const std::byte* weights,
                          bool accumulate) {
  const uint64_t first_a = SwizzledOperand(inputs);
  const uint64_t first_b = SwizzledOperand(weights);
  PinRegisters(d);
  BeginWgmma();
#pragma unroll
  for (int step = 0; step < C::kPanels * 4; ++step) {
    // A descriptor counts in 16 bytes.
    const uint64_t a = first_a + (step / 4 * kTileTokens * kRowBytes + step % 4 * 32) / 16;
    const uint64_t b = first_b + (step / 4 * C::kN * kRowBytes + step % 4 * 32) / 16;
    if constexpr (C::kOperand == Operand::kE4m3) {
      WgmmaE4m3(d, a, b, accumulate || step > 0);
    } else if constexpr (C::kOperand == Operand::kF16) {
      WgmmaF16(d, a, b, accumulate || step > 0);
    } else {
      WgmmaBf16(d, a, b, accumulate || step > 0);
    }
  }
  CommitWgmma();
}

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Params& params, typename C::Shared& shared)
      : params_(params),
        gemm_(params.gemm),
        shared_(shared),
        warpgroup_(__shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0)) {}

  __device__ void Run() {
    for (int work = blockIdx.x; work < params_.token_tiles * params_.row_tiles; work += gridDim.x) {
      const Tile tile = FindTile(params_, work);
      if (tile.tokens == 0) continue;
      if (warpgroup_ * kWarpgroupTokens >= tile.tokens) {
        Idle();
        continue;
      }
      float sums[C::kN / 2] = {};
      if constexpr (C::kOperand == Operand::kE4m3) {
        MultiplyScaled(sums);
      } else {
        Multiply(sums);
      }
      Store(tile, sums);
    }
  }

 private:
  __device__ int FirstToken() const { return WaveIndex() * 16 + LaneIndex() / 4; }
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
      if constexpr (C::kWidens) SyncNamed(1, kConsumerThreads);
      Release(cursor_.stage);
    }
  }

  __device__ void Multiply(float (&sums)[C::kN / 2]) {
    int previous = 0;
    for (int unit = 0; unit < gemm_.weight.units_per_strip; ++unit, cursor_.Advance()) {
      const std::byte* weights = AwaitWeights();
      if constexpr (C::kWidens) {
        AwaitWgmma<0>();
        SyncNamed(1, kConsumerThreads);
      }
      IssueUnit<C>(sums, Inputs(), weights, true);
      if constexpr (!C::kWidens) AwaitWgmma<1>();
      if (unit > 0) Release(previous);
      previous = cursor_.stage;
    }
    AwaitWgmma<0>();
    PinRegisters(sums);
    Release(previous);
  }

  // Each unit has its own scales, so its products are summed apart and then scaled into `sums`,
  // while the other warpgroup has the tensor cores.
  __device__ void MultiplyScaled(float (&sums)[C::kN / 2]) {
    float unscaled[C::kN / 2] = {};
    for (int unit = 0; unit < gemm_.weight.units_per_strip; ++unit, cursor_.Advance()) {
      const std::byte* weights = AwaitWeights();
      IssueUnit<C>(unscaled, Inputs(), weights, false);
      const float* scales = shared_.scales[cursor_.stage];
      float factors[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        factors[i / 2][i % 2] = scales[i / 2] * scales[2 + FirstToken() + i % 2 * 8];
      AwaitWgmma<0>();
      PinRegisters(unscaled);
      Release(cursor_.stage);
#pragma unroll
      for (int i = 0; i < C::kN / 2; ++i)
        sums[i] += unscaled[i] * factors[i / (C::kN / 4)][i / 2 % 2];
    }
  }

  __device__ void Store(const Tile& tile, const float (&sums)[C::kN / 2]) const {
    const int tile_strips = gemm_.gated() ? C::kStrips / 2 : C::kStrips;
    const int first_row = tile.row_tile * tile_strips * kStripRows + LaneIndex() % 4 * 4;
    const int rows = gemm_.weight.rows;
    const auto quad = [&](const PackedMatrix& matrix, int strip, int half, int row) {
      const float* d = sums + strip * 8 + half * 2;
      const float4 values = {d[0], d[1], d[4], d[5]};
      if constexpr (C::kWidens) return FinishSums(matrix, tile.group, row, values);
      return values;
    };
    const bool plain = gemm_.out.dtype == DType::kBf16 && gemm_.bias == nullptr && rows % 4 == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (FirstToken() + half * 8 >= tile.tokens) continue;
      const int token = tile.first_token + FirstToken() + half * 8;
      Bf16* out = gemm_.out.Row<Bf16>(token) + tile.io_group * gemm_.out_group_stride;
      if (gemm_.gated()) {
#pragma unroll
        for (int strip = 0; strip < C::kStrips / 2; ++strip) {
          const int row = first_row + strip * kStripRows;
          if (row >= rows) break;
          StoreBf16x4(out + row,
                      SwiGlu(quad(gemm_.weight, strip, half, row),
                             quad(gemm_.up, strip + C::kStrips / 2, half, row), gemm_.swiglu_limit),
                      false);
        }
      } else if (plain) {
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
          const int row = first_row + strip * kStripRows;
          if (row >= rows) break;
          StoreBf16x4(out + row, quad(gemm_.weight, strip, half, row), gemm_.accumulate);
        }
      } else {
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
          const int row = first_row + strip * kStripRows;
          if (row >= rows) break;
          StoreOutputs(gemm_, token, tile.io_group, row, quad(gemm_.weight, strip, half, row));
        }
      }
    }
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
__global__ void __launch_bounds__(kThreads, 1)
    TiledGemmKernel(const __grid_constant__ Params params) {
#if HADAL_SM90
  extern __shared__ __align__(1024) std::byte tiled_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(tiled_shared);
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].Init(kWarpgroupThreads + C::kStrips);
    shared.empty[threadIdx.x].Init(kConsumerThreads / kWaveSize);
    FenceAsyncProxy();
  }
  __syncthreads();
  BeginKernel();
  if (threadIdx.x >= kConsumerThreads) {
    ShrinkRegisters<72>();
    Produce<C>(params, shared);
  } else {
    GrowRegisters<216>();
    Consumer<C>(params, shared).Run();
  }
#endif
}

int RowTiles(const Gemm& gemm, int n) {
  return CeilDiv(gemm.weight.rows, gemm.gated() ? n / 2 : n);
}

template <Element kElement, Operand kOperand, int kN>
void Launch(Stream& stream, Params params) {
  using C = Config<kElement, kOperand, kN>;
  params.row_tiles = RowTiles(params.gemm, kN);
  const int blocks = std::min(params.token_tiles * params.row_tiles, stream.num_sms());
  stream.Launch(
      TiledGemmKernel<C>,
      {.grid = dim3(blocks), .block = kThreads, .shared_bytes = sizeof(typename C::Shared)},
      params);
}

// The tile width that ends soonest. Wider tiles load less for each product but fill fewer SMs.
int ChooseWidth(const Params& params, int widest, int num_sms) {
  constexpr int kFixedCost = 64;
  const auto cost = [&](int n) {
    return CeilDiv(params.token_tiles * RowTiles(params.gemm, n), num_sms) * (n + kFixedCost);
  };
  int best = widest;
  for (int n = widest / 2; n >= 64; n /= 2) {
    if (cost(n) < cost(best)) best = n;
  }
  return best;
}

}  // namespace

void TiledGemm(Stream& stream, const Gemm& gemm, const TiledInput& input) {
  using enum Element;
  const int token_tiles =
      gemm.routed() ? gemm.routing.count : gemm.weight.groups * CeilDiv(gemm.x.rows, kTileTokens);
  const Params params = {.gemm = gemm, .input = input, .token_tiles = token_tiles};
  if (input.operand == Operand::kE4m3) {
    const int width = ChooseWidth(params, 128, stream.num_sms());
    if (width == 64) return Launch<kE4m3, Operand::kE4m3, 64>(stream, params);
    return Launch<kE4m3, Operand::kE4m3, 128>(stream, params);
  }
  if (gemm.weight.element == kF16) return Launch<kF16, Operand::kF16, 128>(stream, params);
  if (gemm.weight.element == kE4m3) return Launch<kE4m3, Operand::kBf16, 128>(stream, params);
  if (gemm.weight.element == kE2m1) return Launch<kE2m1, Operand::kBf16, 128>(stream, params);
  const int width = ChooseWidth(params, 256, stream.num_sms());
  if (width == 64) return Launch<kBf16, Operand::kBf16, 64>(stream, params);
  if (width == 128) return Launch<kBf16, Operand::kBf16, 128>(stream, params);
  Launch<kBf16, Operand::kBf16, 256>(stream, params);
}

}  // namespace hadal::gpu::sm90
