// Many tokens times weights in any format but F16 and F32, in BF16.
//
// A dot product does not care about the order of its terms. So of weights that must be widened,
// lane 4g + t takes quarter t of the unit's columns, of rows g and g + 8 and of token g of each
// run, whatever positions the instruction gives them.
#include "backend/gpu/gemm/block_scales.cuh"
#include "backend/gpu/gemm/mma_tiles.cuh"
#include "backend/gpu/gemm/mma_tiles.h"
#include "backend/gpu/gemm/sub_blocks.cuh"

namespace hadal::gpu {
namespace {

using tiles::kRunTokens;
using tiles::Params;
using tiles::Sums;

// Gathers the tokens' rows as they are.
template <int kCols, int kMaxRuns>
class Bf16Inputs {
 public:
  static constexpr int kBytes = 2 * kCols;

  // Pieces are shuffled, so that those which eight lanes read together lie in different banks: the
  // same of eight tokens, or of four quarters of two.
  __device__ static int Offset(int token, int piece) {
    if (kBytes == kRowBytes) return PieceOffset(token, piece);
    return token * kBytes + (piece ^ piece / 8 * 2 ^ token % 2) * 16;
  }

  __device__ Bf16Inputs(const Params& params, const Tile& tile) {
    const Gemm& gemm = params.gemm;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      starts_[pass] = tile.first_token + min(Token(pass), tile.tokens - 1);
    if (gemm.routing.x_rows != nullptr) {
#pragma unroll
      for (uint32_t& start : starts_) start = gemm.routing.x_rows[start];
    }
#pragma unroll
    for (uint32_t& start : starts_) {
      start = start * static_cast<uint32_t>(gemm.x.stride / 8) +
              tile.io_group * gemm.x_group_stride / 8;
    }
  }

  template <int kRuns>
  __device__ HADAL_INLINE void Fetch(const Params& params, const tiles::Target& target, int half,
                                     bool /*valid*/) const {
    constexpr bool kTwoLines = kBytes > kRowBytes;  // Then a half is one of them in every row.
    const int place = (kTwoLines ? 8 * half : 0) + threadIdx.x % 8;
    const uint32_t piece = target.step * (kBytes / 16) + place;
    const bool inside = 8 * piece < params.gemm.weight.cols;
    const auto* x = static_cast<const uint4*>(params.gemm.x.data);
    std::byte* own = target.inputs + Offset(Token(0), place);
#pragma unroll
    for (int pass = 0; pass * kPassTokens < kRuns * kRunTokens; ++pass) {
      if (!kTwoLines && pass % 2 != half) continue;
      // Rows that the tile lacks repeat its last, and reach only outputs that are not stored.
      if ((pass + 1) * kPassTokens <= kRuns * kRunTokens || Token(pass) < kRuns * kRunTokens)
        CopyAsync16(own + pass * kPassTokens * kBytes, x + (starts_[pass] + piece), inside);
    }
  }

 private:
  static constexpr int kPassTokens = tiles::kThreads / 8;
  static constexpr int kPasses = kMaxRuns * kRunTokens / kPassTokens;

  __device__ static int Token(int pass) { return pass * kPassTokens + threadIdx.x / 8; }

  uint32_t starts_[kPasses];  // In pieces.
};

struct PlainBf16 : tiles::ArithmeticOf<Element::kBf16> {
  using Copies = tiles::AsyncCopies<Bf16Inputs<UnitCols(kElement), kMaxRuns>>;

  template <int kRuns>
  __device__ HADAL_INLINE void Load(const Params& /*params*/, const std::byte* slots,
                                    Sums<kMaxRuns>& /*sums*/) {
    tiles::LoadFragments(slots, a[0]);
    tiles::LoadFragments(slots + kSlotBytes, a[1]);
  }

  // Half of the columns by half of the runs.
  template <int kRuns>
  __device__ HADAL_INLINE void Multiply(const std::byte* inputs, int part,
                                        Sums<kMaxRuns>& sums) const {
    const std::byte* own = inputs + PieceOffset(LaneIndex() % 8, part / 2 * 4 + LaneIndex() / 8);
#pragma unroll
    for (int run = part % 2; run < kRuns; run += 2) {
      uint32_t b[4];
      LoadMatrices(b, own + run * kRunTokens * kRowBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        MmaBf16(sums[i % 2][run], a[i % 2][part / 2 * 2 + i / 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
    }
  }

  uint32_t a[2][4][4];
};

// `Weights` holds the lane's quarters, and has Widen(strip, half, slice, pairs), which gives eight
// columns of one.
template <typename Weights, int kRunsAtMost = Weights::kMaxRuns>
struct Widened : Weights {
  static constexpr int kMaxRuns = kRunsAtMost;
  using Inputs = Bf16Inputs<UnitCols(Weights::kElement), kMaxRuns>;
  using Copies = tiles::AsyncCopies<Inputs>;

  // Half of the columns by half of the runs, where there are registers for so many weights. The
  // compiler then keeps the sums in their places. Otherwise a quarter of the columns.
  template <int kRuns>
  __device__ HADAL_INLINE void Multiply(const std::byte* inputs, int part,
                                        Sums<kMaxRuns>& sums) const {
    constexpr int kSlices = kMaxRuns == Weights::kMaxRuns ? 2 : 1;
    const int first = part / kSlices * kSlices;
    uint32_t a[kSlices][2][2][4];
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i) {
      uint32_t pairs[4];
      this->Widen(i / 2 % 2, i % 2, first + i / 4, pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) a[i / 4][i / 2 % 2][j / 2][j % 2 * 2 + i % 2] = pairs[j];
    }
#pragma unroll
    for (int run = part % kSlices; run < kRuns; run += kSlices) {
#pragma unroll
      for (int k = 0; k < kSlices; ++k) {
        const uint4 b = *reinterpret_cast<const uint4*>(
            inputs + Inputs::Offset(LaneIndex() / 4, LaneIndex() % 4 * 4 + first + k) +
            run * kRunTokens * Inputs::kBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          MmaBf16(sums[i % 2][run], a[k][i % 2][i / 2], i < 2 ? b.x : b.z, i < 2 ? b.y : b.w);
      }
    }
  }
};

// BlockScales::Adopt for the first kRuns runs.
template <int kRuns, int kRoom>
__device__ HADAL_INLINE float AdoptScale(BlockScales& scales, int strip, float scale,
                                         Sums<kRoom>& sums) {
  Sums<kRuns> used;
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) used[strip][i / 4][i % 4] = sums[strip][i / 4][i % 4];
  const float power = scales.Adopt(strip, scale, used);
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) sums[strip][i / 4][i % 4] = used[strip][i / 4][i % 4];
  return power;
}

struct E4m3Weights : tiles::ArithmeticOf<Element::kE4m3> {
  template <int kRuns, int kRoom>
  __device__ HADAL_INLINE void Load(const Params& /*params*/, const std::byte* slots,
                                    Sums<kRoom>& sums) {
    // For whole tiles, leaving out the runs that they lack makes the longest loop spill registers.
    constexpr int kRescaled = kRoom < kMaxRuns ? kRuns : kRoom;
    const float block_scales[2] = {tiles::ScaleIn(slots), tiles::ScaleIn(slots + kSlotBytes)};
    LoadPieces(slots, 0);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip)
      powers[strip] = BlockScales::PowerForWidening(
          AdoptScale<kRescaled>(scales, strip, block_scales[strip], sums));
  }

  // There are registers for only one of a quarter's two pieces.
  __device__ HADAL_INLINE void LoadRest(const std::byte* slots) { LoadPieces(slots, 1); }
  __device__ HADAL_INLINE void LoadPieces(const std::byte* slots, int piece) {
    const std::byte* own = slots + PieceOffset(LaneIndex() / 4, LaneIndex() % 4 * 2 + piece);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      tiles::LoadPiece(own + i / 2 * kSlotBytes + i % 2 * 8 * kRowBytes, words[i / 2][i % 2]);
  }

  __device__ HADAL_INLINE void Widen(int strip, int half, int slice, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      BlockScales::Widen(words[strip][half][slice % 2 * 2 + i], powers[strip], pairs + 2 * i);
  }

  __device__ float Factor(int strip) const { return scales.FactorAfterWidening(strip); }

  uint32_t words[2][2][4];
  BlockScales scales;
  uint32_t powers[2];
};

struct E2m1Weights : tiles::ArithmeticOf<Element::kE2m1> {
  template <int kRuns, int kRoom>
  __device__ HADAL_INLINE void Load(const Params& /*params*/, const std::byte* slots,
                                    Sums<kRoom>& /*sums*/) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::byte* unit = slots + i / 2 * kSlotBytes;
      tiles::LoadQuarter(unit, i % 2, words[i / 2][i % 2]);
      scales[i / 2][i % 2] =
          static_cast<uint32_t>(unit[kE2m1ScalesOffset + i % 2 * kWarpSize + LaneIndex()]);
    }
  }

  __device__ HADAL_INLINE void Widen(int strip, int half, int slice, uint32_t (&pairs)[4]) const {
    WidenE2m1(words[strip][half][slice], scales[strip][half], pairs);
  }

  uint32_t words[2][2][4];
  uint32_t scales[2][2];
};

// These are widened as they are loaded, both strips by one copy of each format's code.
struct SubBlocks : tiles::ArithmeticOf<Element::kBlocks> {
  static constexpr bool kFewLoops = true;

  __device__ static int UnitBytes(const Params& params) { return params.gemm.weight.unit_bytes; }

  __device__ void Begin(const Params& params, std::byte* room) {
    book = reinterpret_cast<uint32_t*>(room);
    if (params.plan.book_bytes == 0) return;
    BookRange{params.plan.book_start, params.plan.book_bytes / 4}.CopyTo(book);
    CommitCopies();
    AwaitCopies<0>();
    __syncthreads();
  }

  template <int kRuns>
  __device__ HADAL_INLINE void Load(const Params& params, const std::byte* slots,
                                    Sums<kMaxRuns>& /*sums*/) {
#pragma unroll
    for (int i = 0; i < 2 * kSubBlockPairs; ++i) widened[1][i % 2][i / 2] = 0;
#pragma unroll 1
    for (int strip = 0; strip < 2; ++strip) {
#pragma unroll
      for (int i = 0; i < 2 * kSubBlockPairs; ++i)
        widened[0][i % 2][i / 2] = widened[1][i % 2][i / 2];
      VisitSubBlocks(params.gemm.weight.format, [&](auto format) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          SubBlockWeights<decltype(format)::value> weights;
          weights.Load(slots + strip * UnitBytes(params), LogicalRow(half * 8 + LaneIndex() / 4),
                       LaneIndex() % 4);
          weights.Widen(book, widened[1][half]);
        }
      });
    }
  }

  __device__ HADAL_INLINE void Widen(int strip, int half, int slice, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = widened[strip][half][4 * slice + i];
  }

  uint32_t* book;
  uint32_t widened[2][2][kSubBlockPairs];
};

constexpr int kHalfTileTokens = kTileTokens / 2;

template <typename Weights>
void LaunchWholeOrHalf(Stream& stream, const Params& params) {
  if (params.gemm.routing.capacity == kHalfTileTokens)
    return tiles::Launch<Widened<Weights, kHalfTileTokens / kRunTokens>>(stream, params);
  tiles::Launch<Widened<Weights>>(stream, params);
}

TileKernel ChipKernelFor(const ChipKernels& chip, const Gemm& gemm) {
  if (!gemm.allow_fp8_input || gemm.weight.row_scales != nullptr || gemm.up.row_scales != nullptr)
    return nullptr;
  if (gemm.weight.element == Element::kE4m3) return chip.fp8_tiles;
  if (gemm.weight.element == Element::kE2m1) return chip.mxfp4_tiles;
  const WeightFormat format = gemm.weight.format;
  const bool nvfp4 = format == WeightFormat::kNvfp4 || format == WeightFormat::kNvfp4Blocks;
  return nvfp4 ? chip.nvfp4_tiles : nullptr;
}

// AMD's chips have too little shared memory. This is a template so that they get no code.
constexpr bool kTilesFit = kMaxSharedBytes > 64 << 10;

template <typename Queue>
void MultiplyInBf16(Queue& stream, const Gemm& gemm) {
  const Element element = gemm.weight.element;
  const Params params = {.gemm = gemm};
  if (element == Element::kBf16) return tiles::Launch<PlainBf16>(stream, params);
  if (element == Element::kE4m3) return LaunchWholeOrHalf<E4m3Weights>(stream, params);
  if (HasSubBlocks(element)) return tiles::Launch<Widened<SubBlocks>>(stream, params);
  LaunchWholeOrHalf<E2m1Weights>(stream, params);
}

}  // namespace

bool CanTile(const Stream& /*stream*/, WeightFormat format) {
  return format != WeightFormat::kF16 && format != WeightFormat::kF32 && kTilesFit;
}

int RoutedTileTokens(const Stream& stream, WeightFormat format, double mean_tokens) {
  constexpr int kMaxStreamedBlockTokens = 24;
  if (IsBlockFormat(format) && format != WeightFormat::kMxfp4Blocks &&
      mean_tokens <= kMaxStreamedBlockTokens)
    return kMaxStreamedTokens;
  // With few tokens, these take as long to decode as to read. Two blocks on a multiprocessor then
  // fill each other's gaps.
  const bool halves = (format == WeightFormat::kMxfp4 || format == WeightFormat::kFp8Block) &&
                      mean_tokens < 0.75 * kHalfTileTokens &&
                      tiles::CardOf(stream).shared_bytes >= 160 << 10;
  return halves ? kHalfTileTokens : kTileTokens;
}

// Tiles do not split their columns, so a few long ones would leave most of the chip idle.
bool PrefersTiles(const Stream& stream, const Gemm& gemm) {
  constexpr int kShortCols = 512;
  constexpr int kSmallestTile = 32 * 64;
  if (gemm.routed()) return gemm.routing.capacity > kMaxStreamedTokens;
  if (gemm.parts > 1 || gemm.x.rows <= kTileTokens / 2 || !CanTile(stream, gemm.weight.format))
    return false;
  const int64_t outputs = gemm.x.rows * gemm.weight.groups * gemm.weight.rows;
  return gemm.weight.cols <= kShortCols || 3 * outputs / kSmallestTile >= stream.num_sms();
}

void RunTiles(Stream& stream, const Gemm& gemm) {
  if (const TileKernel own = ChipKernelFor(stream.chip(), gemm)) return own(stream, gemm);
  if constexpr (kTilesFit) MultiplyInBf16(stream, gemm);
}

}  // namespace hadal::gpu
