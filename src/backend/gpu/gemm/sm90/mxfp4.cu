// Many tokens in E4M3 times MXFP4 weights, on the FP8 tensor cores.
//
// E2M1 is exact in E5M2, with 26 powers of two to spare. So a row's four scales in a unit become
// one, the largest, and the values take the rest. A unit's products are summed apart and then
// scaled, which also keeps the tensor cores' short sums from losing precision.
//
// Speed: bound by the consumers, which decode and scale, even where a tile has few tokens.

#include "backend/gpu/gemm/sm90/decoding.cuh"
#include "backend/gpu/gemm/sm90/decoding_outputs.cuh"

namespace hadal::gpu::sm90 {
namespace {

// A lane's 32 weights of a row.
struct LaneRow {
  __device__ LaneRow(const std::byte* unit, int half) {
    constexpr int kDeepest = 26;  // Smaller scales count as this: 2^-26 is below a float's notice.
    constexpr int kTopExponent = 13;
    const int piece = half * kWarpSize + LaneIndex();
    words = reinterpret_cast<const uint4*>(unit)[piece];
    const uint32_t all = reinterpret_cast<const uint32_t*>(unit + kE2m1ScalesOffset)[piece / 4];
    const int largest = max(max(all, all << 8), max(all << 16, all << 24)) >> 24;
    const int own = static_cast<int>(unit[kE2m1ScalesOffset + piece]);
    const uint32_t depth = min(largest - own, kDeepest);
    magnitudes = {0x72706c00U - depth * 0x04040400U, 0x7a787674U - depth * 0x04040404U};
    factor = __uint_as_float(max(largest - kE2m1ScaleShift - kTopExponent, 0) << 23);
  }

  // Columns 4, 2, 0 and 6 of a word (InterleaveE2m1), and the four after those. Multiplications do
  // what shifts could, since they have a pipeline of their own.
  __device__ void DecodeWord(int index, uint32_t& even, uint32_t& odd) const {
    constexpr uint32_t kSpreadSigns = 1U << 6 | 1U << 11 | 1U << 16 | 1U << 25;
    const uint32_t word = index == 0   ? words.x
                          : index == 1 ? words.y
                          : index == 2 ? words.z
                                       : words.w;
    const uint32_t signs = word & 0xd200d200U;
    uint32_t codes;  // Their magnitudes as nibbles: one moves up by a bit, and two by two.
    asm("{ .reg .b32 t; sub.u32 t, %1, %2; add.u32 t, t, %3; mad.lo.u32 %0, %4, 3, t; }"
        : "=r"(codes)
        : "r"(word), "r"(signs), "r"(word & 0x20382038U), "r"(word & 0x0dc00dc0U));
    const auto decode = [&](uint32_t selector, uint32_t sign_byte) {
      return PickBytes(magnitudes.x, magnitudes.y, selector) |
             (__dp4a(signs, sign_byte, 0U) * kSpreadSigns & 0x80808080U);
    };
    even = decode(codes, 1U << 8);
    odd = decode(__dp2a_lo(codes, 1U << 8, 0U), 1U << 24);
  }

  uint4 words;
  uint2 magnitudes;  // The eight of E2M1, scaled, as E5M2.
  float factor;
};

// Each of the four products starts as soon as its operand is decoded.
template <int kColumns>
__device__ HADAL_INLINE void MultiplyUnit(const std::byte* unit, uint64_t inputs,
                                          const Turns& turns, HalfSums& sums) {
  const LaneRow rows[2] = {{unit, 0}, {unit, 1}};
  uint32_t operands[4][4];
  HalfSums unscaled;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    rows[0].DecodeWord(step, operands[step][0], operands[step][2]);
    rows[1].DecodeWord(step, operands[step][1], operands[step][3]);
    PinOperand(operands[step]);
    if (step == 0) turns.Await();
    BeginWgmma();
    NarrowWgmma<kColumns>::E5m2ByE4m3(unscaled, operands[step], inputs + 2 * step, step > 0);
  }
  CommitWgmma();
  turns.Pass();
  AwaitWgmma<0>();
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    asm volatile("" : "+f"(unscaled[i])::"memory");
    sums[i] += unscaled[i] * rows[i / 2 % 2].factor;
    asm volatile("" : "+f"(sums[i])::"memory");
  }
}

// Leaves the last stage to be released.
template <int kColumns>
__device__ HADAL_INLINE void MultiplyUnits(DecodingRing& ring, int units, const Turns& turns,
                                           HalfSums (&sums)[2]) {
#pragma unroll 1
  for (;; ring.Release()) {
    ring.AwaitFull();
    const uint64_t inputs = SwizzledOperand(ring.inputs());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // There are always two. Without the branch the assembler overlaps them, and spills.
      if (half == ring.halves()) break;
      MultiplyUnit<kColumns>(ring.unit(half, WarpIndex()), inputs, turns, sums[half]);
    }
    if (--units == 0) break;
  }
}

__global__ void __launch_bounds__(kTileThreads, 1)
    Mxfp4Kernel(const __grid_constant__ DecodingPlan plan) {
  extern __shared__ __align__(1024) std::byte mxfp4_shared[];
  const auto multiply = [&](DecodingRing& ring, const Turns& turns,
                            const Tile& tile) __attribute__((always_inline)) {
    HalfSums sums[2] = {};
    VisitColumns(tile.tokens, [&](auto columns) {
      MultiplyUnits<decltype(columns)::value>(ring, plan.gemm.weight.units_per_strip, turns, sums);
    });
    StoreHalves(plan, tile, sums, [&](int token) {
      return *reinterpret_cast<const float2*>(ring.token_scales() + token);
    });
    ring.Release();
  };
  RunDecoding<1>(plan, mxfp4_shared, multiply);
}

}  // namespace

void Mxfp4Gemm(Stream& stream, const Gemm& gemm, const OrderedInput& input,
               const Overlap& overlap) {
  const DecodingPlan plan = PlanDecoding(stream, gemm, input, overlap, 0);
  stream.Launch(Mxfp4Kernel, ShapeOf(stream, plan, 0), plan);
}

}  // namespace hadal::gpu::sm90
