// Many tokens times weights in BF16 or F16, or in a narrower format that is widened to BF16.
//
// Speed: bound by the tensor cores, or by reading weights when an expert has few tokens.

#include "backend/gpu/gemm/sm90/tiled.cuh"
#include "backend/gpu/gemm/sm90/tiled.h"
#include "base/error.h"

namespace hadal::gpu::sm90 {
namespace {

// Both consumer warpgroups turn a stage's weights into two panels of BF16.
template <typename C>
__device__ void Widen(const std::byte* weights, const float* scales, std::byte* widened) {
  const auto store = [&](int row, int piece, const uint32_t* pairs) {
    *reinterpret_cast<uint4*>(widened + piece / 8 * C::kN * kRowBytes +
                              PieceOffset(row, piece % 8)) = {pairs[0], pairs[1], pairs[2],
                                                              pairs[3]};
  };
  static_assert(C::kStrips * kWarpSize == kTileConsumerThreads, "one warp for each strip");
  const std::byte* unit = weights + WarpIndex() * UnitBytes(C::kElement);
  const int first_row = WarpIndex() * kStripRows;
  const int lane = LaneIndex();
  const float scale = scales[WarpIndex() / (C::kStrips / 2)];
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
  __device__ Consumer(const TiledParams& params, typename C::Shared& shared)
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
    const std::byte* weights = shared_.weights(cursor_.stage);
    if constexpr (C::kWidens) Widen<C>(weights, shared_.scales[cursor_.stage], widened);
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

  const TiledParams& params_;
  const Gemm& gemm_;
  typename C::Shared& shared_;
  const int warpgroup_;
  Cursor<C::kStages> cursor_;
  int turn_ = 0;
};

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
void Launch(Stream& stream, const Gemm& gemm, const Overlap& overlap) {
  LaunchTiled<TiledConfig<kElement, kN>, Consumer>(stream, gemm, overlap);
}

}  // namespace

Tensor ConvertToF16(Stream& stream, Scratch& scratch, const Tensor& x) {
  const Tensor out =
      Tensor::Dense(scratch.Take<uint16_t>(x.rows * x.cols), DType::kF16, x.rows, x.cols);
  stream.Launch(ConvertToF16Kernel, {.grid = dim3(x.rows), .block = 256}, x, out.Row<uint4>(0));
  return out;
}

void TiledGemm(Stream& stream, const Gemm& gemm, const Overlap& overlap) {
  using enum Element;
  if (gemm.weight.element == kF16) return Launch<kF16, 128>(stream, gemm, overlap);
  if (gemm.weight.element == kE4m3) return Launch<kE4m3, 128>(stream, gemm, overlap);
  HADAL_CHECK(gemm.weight.element == kBf16);
  const int width = ChooseWidth(gemm, TokenTiles(gemm), 64, overlap.sms);
  if (width == 64) return Launch<kBf16, 64>(stream, gemm, overlap);
  if (width == 128) return Launch<kBf16, 128>(stream, gemm, overlap);
  Launch<kBf16, 256>(stream, gemm, overlap);
}

}  // namespace hadal::gpu::sm90
