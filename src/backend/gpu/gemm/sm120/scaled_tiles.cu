// Many tokens times weights in FP8 blocks, MXFP4 or NVFP4, for the workstation Blackwell. Its
// matrix instruction takes the weights and their scales as they are, and bulk copies bring them.
#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/gemm/block_scales.cuh"
#include "backend/gpu/gemm/sm120/block_scaled_mma.cuh"
#include "backend/gpu/gemm/sm120/nvfp4_input.h"
#include "backend/gpu/gemm/sm120/rounding.cuh"

namespace hadal::gpu::sm120 {
namespace {

using tiles::kRoundedBytes;
using tiles::Params;
using AllSums = tiles::Sums<kTileTokens / tiles::kRunTokens>;

// On sm_120 the form that may reach another block of a cluster costs a call.
__device__ void CopyToOwnBlock(void* shared, const void* global, uint32_t bytes,
                               sm90::Barrier& barrier) {
#if __CUDA_ARCH__ < 1200
  sm90::CopyBulk(shared, global, bytes, barrier);
#else
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address())
      : "memory");
#endif
}

// One barrier for each stage of inputs counts that step's weights too. Each warp's first lane
// arrives for its own copies.
template <int kTokenBytes>
class BulkCopies {
 public:
  static constexpr int kInputBytes = kTokenBytes;

  __device__ BulkCopies(const Params& /*params*/, const Tile& tile, const tiles::Strips& strips)
      : strips_(strips), first_token_(tile.first_token), bytes_(tile.tokens * kInputBytes) {
    if (threadIdx.x <= tiles::kMaxDepth) BarrierOf(threadIdx.x).Init(2 * tiles::kMaxWarps);
    sm90::FenceAsyncProxy();
    __syncthreads();
  }

  template <typename Arithmetic, int kRuns, bool kHasSlots>
  __device__ HADAL_INLINE void Fetch(const Params& params, const tiles::Target& target,
                                     int part) const {
    if (part > 0) return;
    sm90::FenceAsyncProxy();  // The slots' last readers come before the copies.
    __syncwarp();
    if (LaneIndex() != 0 || target.step >= params.gemm.weight.units_per_strip) return;
    sm90::Barrier& barrier = BarrierOf(target.stage);
    const int bytes = kHasSlots ? Arithmetic::UnitBytes(params) : 0;
    barrier.ArriveExpecting(2 * bytes + (threadIdx.x == 0 ? bytes_ : 0));
#pragma unroll
    for (int strip = 0; kHasSlots && strip < 2; ++strip) {
      std::byte* slot = target.slots + strip * tiles::SlotBytes(Arithmetic::kElement, bytes);
      CopyToOwnBlock(slot, strips_.units[strip] + target.step * bytes, bytes, barrier);
      if (Arithmetic::kElement == Element::kE4m3)
        CopyAsync4(slot + bytes, strips_.scales[strip] + target.step);
    }
    if (threadIdx.x == 0) {
      const int64_t row = target.step * params.gemm.out.rows + first_token_;
      CopyToOwnBlock(target.inputs, params.rounded + row * kInputBytes, bytes_, barrier);
    }
    barrier.ArriveAfterCopies();
  }

  __device__ void Await(int depth, int stage) {
    BarrierOf(stage).Wait(parity_);
    if (stage == depth) parity_ ^= 1;
  }

 private:
  __device__ static sm90::Barrier& BarrierOf(int stage) {
    __shared__ sm90::Barrier barriers[tiles::kMaxDepth + 1];
    return barriers[stage];
  }

  tiles::Strips strips_;
  int first_token_;
  int bytes_;
  uint32_t parity_ = 0;
};

// What the Arithmetics for inputs in E4M3 share: the weights of a step, as the instructions take
// them.
template <Element kStored, Operands kOperands>
struct BlockScaled : tiles::ArithmeticOf<kStored> {
  static constexpr bool kFewLoops = true;
  using Copies = BulkCopies<kRoundedBytes>;

  template <int kRuns>
  __device__ HADAL_INLINE void Multiply(const std::byte* inputs, int part, AllSums& sums) const {
#pragma unroll
    for (int run = part; run < kRuns; run += tiles::kParts) {
      const std::byte* tokens = inputs + run * tiles::kRunTokens * kRoundedBytes;
      uint32_t b[4][2];
      tiles::LoadRoundedRun(tokens, b);
      const uint32_t scales =
          *reinterpret_cast<const uint32_t*>(tokens + LaneIndex() / 4 * kRoundedBytes + kRowBytes);
      MultiplyQuarter<0>(b[0], scales, run, sums);
      MultiplyQuarter<1>(b[1], scales, run, sums);
      MultiplyQuarter<2>(b[2], scales, run, sums);
      MultiplyQuarter<3>(b[3], scales, run, sums);
    }
  }

  // By 32 bytes of the inputs.
  template <int kQuarter>
  __device__ HADAL_INLINE void MultiplyQuarter(const uint32_t (&b)[2], uint32_t b_scales, int run,
                                               AllSums& sums) const {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      MmaBlockScaled<kOperands, kQuarter>(sums[strip][run], a[strip][kQuarter], b[0], b[1],
                                          a_scales[strip], b_scales);
    }
  }

  uint32_t a[2][4][4];
  uint32_t a_scales[2];
};

struct ScaledE4m3 : BlockScaled<Element::kE4m3, Operands::kE4m3> {
  template <int kRuns>
  __device__ HADAL_INLINE void Load(const Params& params, const std::byte* slots, AllSums& sums) {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const std::byte* unit = slots + strip * tiles::SlotBytes(kElement, UnitBytes(params));
      tiles::LoadFragments(unit, a[strip]);
      a_scales[strip] =
          (__float_as_uint(scales.Adopt(strip, tiles::ScaleIn(unit), sums)) >> 23) * 0x01010101U;
    }
  }

  __device__ float Factor(int strip) const { return scales.Factor(strip); }

  BlockScales scales;
};

// Moves the eight codes of InterleaveE2m1 to bits 5 to 2 of a byte each: those of columns 2, 0, 3
// and 1, and those of columns 4, 6, 5 and 7.
__device__ void SpreadE2m1(uint32_t word, uint32_t& first, uint32_t& second) {
  first = (word >> 1 & 0x001c001cU) | (word >> 7 & 0x00200020U) | (word << 4 & 0x1c001c00U) |
          (word >> 2 & 0x20002000U);
  second = (word << 2 & 0x001c001cU) | (word >> 4 & 0x00200020U) | (word & 0x0c000c00U) |
           (word >> 1 & 0x30003000U);
}

struct ScaledE2m1 : BlockScaled<Element::kE2m1, Operands::kE2m1> {
  template <int kRuns>
  __device__ HADAL_INLINE void Load(const Params& params, const std::byte* slots,
                                    AllSums& /*sums*/) {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const std::byte* unit = slots + strip * UnitBytes(params);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t words[4];
        LoadMatrices(words,
                     unit + (half * 8 + LaneIndex() % 8) * kE2m1RowBytes + LaneIndex() / 8 * 16);
#pragma unroll
        for (int k = 0; k < 4; ++k) SpreadE2m1(words[k], a[strip][k][half], a[strip][k][half + 2]);
      }
      const auto* scales = reinterpret_cast<const uint32_t*>(unit + kE2m1ScalesOffset);
      a_scales[strip] =
          scales[LaneIndex() % 2 * 8 + LaneIndex() / 4] - kE2m1ScaleShift * 0x01010101U;
    }
  }

  __device__ static float Factor(int /*strip*/) { return 1 / kE2m1SumFactor; }
};

struct ScaledNvfp4 : tiles::ArithmeticOf<Element::kBlocks> {
  using Copies = BulkCopies<kNvfp4InputBytes>;
  static constexpr bool kFewLoops = true;
  static constexpr bool kScalesTokens = true;
  static constexpr blocks::UnitLayout kLayout = blocks::LayoutOf(WeightFormat::kNvfp4);

  __device__ static int UnitBytes(const Params& /*params*/) { return kLayout.bytes; }

  template <int kRuns>
  __device__ HADAL_INLINE void Load(const Params& params, const std::byte* slots,
                                    AllSums& /*sums*/) {
    const int word = LaneIndex() % 4;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const std::byte* unit = slots + strip * UnitBytes(params);
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        uint32_t sides[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int field =
              (2 * k + i / 2) * blocks::kUnitRows + LogicalRow(i % 2 * 8 + LaneIndex() / 4);
          sides[i] = reinterpret_cast<const uint16_t*>(unit + kLayout.side_offset)[field];
          // The instruction's scales have no sign, so the values take it.
          a[strip][k][i] =
              reinterpret_cast<const uint32_t*>(unit)[word * blocks::kUnitFields + field] ^
              (sides[i] >> (word / 2 * 8 + 7) & 1) * 0x88888888U;
        }
        a_scales[strip][k] =
            (word % 2 == 0 ? sides[0] | sides[2] << 16 : sides[1] | sides[3] << 16) & 0x7f7f7f7fU;
      }
      tensor_scales[strip] = *reinterpret_cast<const float*>(unit + kLayout.head_offset);
    }
  }

  template <int kRuns>
  __device__ HADAL_INLINE void Multiply(const std::byte* inputs, int part, AllSums& sums) const {
#pragma unroll
    for (int run = part; run < kRuns; run += tiles::kParts) {
      const std::byte* tokens = inputs + run * tiles::kRunTokens * kNvfp4InputBytes;
#pragma unroll
      for (int term = 0; term < kNvfp4Terms; ++term) {
        uint32_t b[4];
        LoadMatrices(b, tokens + LaneIndex() % 8 * kNvfp4InputBytes + term * kNvfp4TermBytes +
                            LaneIndex() / 8 * 16);
        const uint2 scales = reinterpret_cast<const uint2*>(
            tokens + LaneIndex() / 4 * kNvfp4InputBytes + kNvfp4ScalesOffset)[term];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int strip = i % 2, k = i / 2;
          MmaBlockScaled<Operands::kNvfp4>(sums[strip][run], a[strip][k], b[2 * k], b[2 * k + 1],
                                           a_scales[strip][k], k == 0 ? scales.x : scales.y);
        }
      }
    }
  }

  __device__ float Factor(int strip) const { return tensor_scales[strip] / kSubBlockSumFactor; }

  uint32_t a[2][2][4];
  uint32_t a_scales[2][2];
  float tensor_scales[2];
};

void MultiplyNvfp4(Stream& stream, const Gemm& gemm) {
  Scratch scratch(stream);
  const Nvfp4Input input = RoundToNvfp4(stream, scratch, gemm);
  tiles::Launch<ScaledNvfp4>(
      stream, {.gemm = gemm, .rounded = input.steps, .token_scales = input.token_scales});
}

}  // namespace

const ChipKernels kKernels = {.name = "block-scaled FP8",
                              .checks_itself = true,
                              .max_tile_bytes = 99 << 10,
                              .fp8_tiles = tiles::RoundAndLaunch<RoundToMxfp8<false>, ScaledE4m3>,
                              .mxfp4_tiles = tiles::RoundAndLaunch<RoundToMxfp8<true>, ScaledE2m1>,
                              .nvfp4_tiles = MultiplyNvfp4};

}  // namespace hadal::gpu::sm120
