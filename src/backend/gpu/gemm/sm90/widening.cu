// Many tokens times weights that are widened to BF16 in registers.
//
// The format and the number of columns are chosen inside the loop, one after the other, so that the
// code grows with their sum and not with their product.
//
// Speed: bound by decoding up to about 64 tokens a tile, and then by the tensor cores.

#include "backend/gpu/gemm/sm90/decoding.cuh"
#include "backend/gpu/gemm/sm90/decoding_outputs.cuh"
#include "backend/gpu/gemm/sm90/widening_e2m1.cuh"
#include "backend/gpu/gemm/sub_blocks.cuh"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kSteps = 8;

// A lane has sub-block lane % 4 of two rows in each half.
using LanePairs = uint32_t[2][2][kSubBlockPairs];

// Like SubBlockWeights.
struct E2m1Weights {
  __device__ void Load(const std::byte* unit, int row, int index) {
    const int piece = StoredRow(row) * 4 + index;
    packed = reinterpret_cast<const uint4*>(unit)[piece];
    scale = static_cast<uint32_t>(unit[kE2m1ScalesOffset + piece]);
  }

  __device__ void Widen(const uint32_t* /*book*/, uint32_t (&pairs)[kSubBlockPairs]) const {
    const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) WidenE2m1(words[i], scale, pairs + 4 * i);
  }

  uint4 packed;
  uint32_t scale;
};

template <typename Weights>
__device__ HADAL_INLINE void WidenAs(const DecodingRing& ring, const uint32_t* book,
                                     LanePairs& pairs) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == 1 && ring.halves() == 1) break;
    Weights weights[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weights[row].Load(ring.unit(half, WarpIndex()),
                        LogicalRow(LaneIndex() / 4) + row * LogicalRow(8), LaneIndex() % 4);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) weights[row].Widen(book, pairs[half][row]);
  }
}

__device__ HADAL_INLINE void MultiplyWidened(const LanePairs& pairs, const DecodingRing& ring,
                                             int tokens, const Turns& turns, HalfSums (&sums)[2]) {
  uint32_t operands[2][kSteps][4];
#pragma unroll
  for (int step = 0; step < 2 * kSteps; ++step) {
    uint32_t(&operand)[4] = operands[step / kSteps][step % kSteps];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      operand[i] = pairs[step / kSteps][i % 2][2 * (step % kSteps) + i / 2];
    PinOperand(operand);
  }
  // The next eight tokens are two panels further. A descriptor counts in 16 bytes.
  const uint64_t first = SwizzledOperand(ring.inputs()) + (uint64_t{kPanelBytes / 16} << 32);
  const auto multiply = [&](auto columns, int halves) {
    turns.Await();
    BeginWgmma();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        NarrowWgmma<decltype(columns)::value>::Bf16(
            sums[half], operands[half][step], first + (step / 4 * kPanelBytes + step % 4 * 32) / 16,
            true);
      }
    }
    CommitWgmma();
    turns.Pass();
    AwaitWgmma<0>();
    PinRegisters(sums[0]);
    PinRegisters(sums[1]);
  };
  if (ring.halves() == 2) {
    VisitColumns(tokens, [&](auto columns) { multiply(columns, 2); });
  } else {
    VisitColumns(tokens, [&](auto columns) { multiply(columns, 1); });
  }
}

__global__ void __launch_bounds__(kTileThreads, 1)
    WideningKernel(const __grid_constant__ DecodingPlan plan, BookRange book_range) {
  extern __shared__ __align__(1024) std::byte widening_shared[];
  auto* book = reinterpret_cast<uint32_t*>(widening_shared + plan.table_offset());
  book_range.CopyTo(book);
  CommitCopies();
  AwaitCopies<0>();
  book = Settled(book);
  const PackedMatrix& matrix = plan.gemm.weight;
  RunDecoding(
      plan, widening_shared,
      [&](DecodingRing& ring, const Turns& turns, const Tile& tile) __attribute__((always_inline)) {
        HalfSums sums[2] = {};
#pragma unroll 1
        for (int unit = 0; unit < matrix.units_per_strip; ++unit, ring.Release()) {
          ring.AwaitFull();
          LanePairs pairs;
          if (matrix.element == Element::kE2m1) {
            WidenAs<E2m1Weights>(ring, book, pairs);
          } else {
            VisitSubBlocks(matrix.format, [&](auto format) {
              WidenAs<SubBlockWeights<decltype(format)::value>>(ring, book, pairs);
            });
          }
          MultiplyWidened(pairs, ring, tile.tokens, turns, sums);
        }
        const float factor = matrix.element == Element::kE2m1 ? kE2m1SumFactor : kSubBlockSumFactor;
        StoreHalves(plan, tile, sums, factor);
      });
}

}  // namespace

void WideningGemm(Stream& stream, const Gemm& gemm, const OrderedInput& input,
                  const Overlap& overlap) {
  const BookRange book = BookRange::Of(gemm.weight);
  const DecodingPlan plan = PlanDecoding(stream, gemm, input, overlap, 4 * book.size);
  if (gemm.weight.element == Element::kE2m1 && plan.halves == 2)
    return WidenE2m1Tiles(stream, plan);
  stream.Launch(WideningKernel, ShapeOf(stream, plan, 4 * book.size), plan, book);
}

}  // namespace hadal::gpu::sm90
