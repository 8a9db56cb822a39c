// widening.cu for MXFP4 in tiles of two halves, which is what V4's experts have.
//
// With only one format there is room for a loop for every eight tokens. A warpgroup widens the next
// weights while its own products run, so the two take no turns.
//
// Speed: bound by decoding with few tokens a tile, and then by the tensor cores.
#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/sm90/decoding.cuh"
#include "backend/gpu/gemm/sm90/decoding_outputs.cuh"
#include "backend/gpu/gemm/sm90/widening_e2m1.cuh"

namespace hadal::gpu::sm90 {

#define HADAL_FIRST20 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" HADAL_TENS(1)
HADAL_DEFINE_NARROW(8, "%0,%1,%2,%3")
HADAL_DEFINE_NARROW(24, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11")
HADAL_DEFINE_NARROW(40, HADAL_FIRST20)
HADAL_DEFINE_NARROW(56, HADAL_FIRST20 ",%20,%21,%22,%23,%24,%25,%26,%27")
HADAL_DEFINE_NARROW(72, HADAL_FIRST30 ",%30,%31,%32,%33,%34,%35")
HADAL_DEFINE_NARROW(88, HADAL_FIRST30 HADAL_TENS(3) ",%40,%41,%42,%43")
HADAL_DEFINE_NARROW(104, HADAL_FIRST30 HADAL_TENS(3) HADAL_TENS(4) ",%50,%51")
HADAL_DEFINE_NARROW(120, HADAL_FIRST60)

namespace {

// Like VisitColumns, in steps of eight.
template <int kFewest = 8, int kMost = kTileTokens, typename Visitor>
__device__ HADAL_INLINE void VisitRuns(int tokens, const Visitor& visit) {
  constexpr int kMiddle = (kFewest + kMost - 8) / 2;
  if constexpr (kFewest == kMost) {
    visit(std::integral_constant<int, kMost>());
  } else if (tokens <= kMiddle) {
    VisitRuns<kFewest, kMiddle>(tokens, visit);
  } else {
    VisitRuns<kMiddle + 8, kMost>(tokens, visit);
  }
}

// A lane's 32 columns of two rows in each half of the tile.
class E2m1Unit {
 public:
  __device__ explicit E2m1Unit(const DecodingRing& ring) {
    const std::byte* first = ring.unit(0, WarpIndex());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::byte* unit = first + i / 2 * kHalfStrips * UnitBytes(Element::kE2m1);
      const int piece = i % 2 * kWarpSize + LaneIndex();
      const uint4 packed = reinterpret_cast<const uint4*>(unit)[piece];
      words_[i][0] = packed.x, words_[i][1] = packed.y, words_[i][2] = packed.z,
      words_[i][3] = packed.w;
      scales_[i] = static_cast<uint32_t>(unit[kE2m1ScalesOffset + piece]);
    }
  }

  // The operands of both halves for kCount steps from `first` on. A word makes two steps.
  template <int kCount>
  __device__ HADAL_INLINE void Widen(int first, uint32_t (&operands)[kCount][2][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int word = i / 4, half = i / 2 % 2, row = i % 2;
      uint32_t pairs[4];
      WidenE2m1(words_[i % 4][first / 2 + word], scales_[i % 4], pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) operands[2 * word + j / 2][half][j % 2 * 2 + row] = pairs[j];
    }
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) PinOperand(operands[i / 2][i % 2]);
  }

 private:
  uint32_t words_[4][4];
  uint32_t scales_[4];
};

template <int kColumns, int kCount>
__device__ HADAL_INLINE void StartSteps(const uint32_t (&operands)[kCount][2][4], int first,
                                        const DecodingRing& ring, HalfSums (&sums)[2]) {
  // The next eight tokens are two panels further. A descriptor counts in 16 bytes.
  const uint64_t high = (SwizzledOperand(ring.inputs()) >> 32) + kPanelBytes / 16;
  const uint32_t low = SwizzledOperand(ring.inputs());
  BeginWgmma();
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    const int step = first + i / 2;
    NarrowWgmma<kColumns>::Bf16(sums[i % 2], operands[i / 2][i % 2],
                                high << 32 | (low + (step / 4 * kPanelBytes + step % 4 * 32) / 16),
                                true);
  }
  CommitWgmma();
}

// No product may be under way where the loop goes round, or the assembler waits after each one.
template <int kColumns>
__device__ HADAL_INLINE void MultiplyE2m1(DecodingRing& ring, int units, HalfSums (&sums)[2]) {
  ring.AwaitFull();
  E2m1Unit unit(ring);
  uint32_t early[2][2][4];
  unit.Widen(0, early);
#pragma unroll 1
  for (; units > 0; --units) {
    StartSteps<kColumns>(early, 0, ring, sums);
    uint32_t middle[4][2][4];
    unit.Widen(2, middle);
    StartSteps<kColumns>(middle, 2, ring, sums);
    uint32_t late[2][2][4];
    unit.Widen(6, late);
    StartSteps<kColumns>(late, 6, ring, sums);
    DecodingRing next = ring;
    next.Advance();
    if (units > 1) next.AwaitFull();
    unit = E2m1Unit(next);  // After the last unit, what this reads is not used.
    AwaitWgmma<2>();
    unit.Widen(0, early);
    AwaitWgmma<0>();
    PinRegisters(sums[0]);
    PinRegisters(sums[1]);
    ring.Release();
  }
}

__global__ void __launch_bounds__(kTileThreads, 1)
    E2m1Kernel(const __grid_constant__ DecodingPlan plan) {
  extern __shared__ __align__(1024) std::byte widening_shared[];
  RunDecoding(plan, widening_shared,
              [&](DecodingRing& ring, const Turns& /*turns*/, const Tile& tile)
                  __attribute__((always_inline)) {
                    HalfSums sums[2] = {};
                    VisitRuns(tile.tokens, [&](auto columns) __attribute__((always_inline)) {
                      MultiplyE2m1<decltype(columns)::value>(ring, plan.gemm.weight.units_per_strip,
                                                             sums);
                    });
                    StoreHalves(plan, tile, sums, kE2m1SumFactor);
                  });
}

}  // namespace

void WidenE2m1Tiles(Stream& stream, const DecodingPlan& plan) {
  stream.Launch(E2m1Kernel, ShapeOf(stream, plan, 0), plan);
}

}  // namespace hadal::gpu::sm90
