// Many tokens in E4M3 times weights in FP8 blocks or MXFP4, for Ada, whose mma.sync takes FP8.
// Others run the same code with the instruction emulated.
#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/rounded_input.cuh"

namespace hadal::gpu::sm89 {
namespace {

using tiles::kRoundedBytes;
using tiles::Params;
using AllSums = tiles::Sums<kTileTokens / tiles::kRunTokens>;

// 16 x 32 times 32 x 8. The operands lie as MmaBf16's do, with two values in place of each.
__device__ void MmaE4m3(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
      "{%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int shift = 0; shift < 32; shift += 16) {
    const auto widen = [shift](uint32_t word) {
      return MultiplyBf16(WidenE4m3<0>(word >> shift), kE4m3Correction);
    };
    const uint32_t wide[4] = {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])};
    MmaBf16(d, wide, widen(b0), widen(b1));
  }
#endif
}

// E4M3, with a float for each step. With kByQuarters the columns are in the order in which the
// instructions take the weights of LoadQuarter.
template <bool kByQuarters>
struct RoundSteps {
  __device__ static void Store(float (&v)[8], int lane, std::byte* target) {
    const float scale = WarpMax<tiles::kStepLanes>(tiles::LargestMagnitude(v)) / 448;
    const float inverse = 1 / scale;
#pragma unroll
    for (float& value : v) value *= inverse;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int word = 2 * lane + i;
      reinterpret_cast<uint32_t*>(target)[kByQuarters ? word % 8 * 4 + word / 8 : word] =
          PackE4m3(v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3]);
    }
    if (lane < 4) reinterpret_cast<float*>(target + kRowBytes)[lane] = scale;
  }
};

class RoundedInputs {
 public:
  static constexpr int kBytes = kRoundedBytes;

  __device__ RoundedInputs(const Params& /*params*/, const Tile& tile)
      : first_token_(tile.first_token), bytes_(tile.tokens * kBytes) {}

  template <int kRuns>
  __device__ HADAL_INLINE void Fetch(const Params& params, const tiles::Target& target, int half,
                                     bool valid) const {
    constexpr int kPassBytes = 16 * tiles::kThreads;
    const std::byte* source =
        tiles::RoundedStep(params, target.step, first_token_) + 16 * threadIdx.x;
#pragma unroll
    for (int first = half * kPassBytes; first < kRuns * tiles::kRunTokens * kBytes;
         first += 2 * kPassBytes) {
      const int at = first + 16 * threadIdx.x;
      if (at < bytes_) CopyAsync16(target.inputs + at, source + first, valid);
    }
  }

 private:
  int first_token_;
  int bytes_;
};

// The weights of a step in E4M3, with a scale for each of the lane's rows.
template <Element kStored>
struct InE4m3 : tiles::ArithmeticOf<kStored> {
  static constexpr bool kFewLoops = true;
  using Copies = tiles::AsyncCopies<RoundedInputs>;

  template <int kRuns>
  __device__ HADAL_INLINE void Multiply(const std::byte* inputs, int part, AllSums& sums) const {
#pragma unroll
    for (int run = part; run < kRuns; run += tiles::kParts) {
      const std::byte* tokens = inputs + run * tiles::kRunTokens * kRoundedBytes;
      uint32_t b[4][2];
      tiles::LoadRoundedRun(tokens, b);
      float unscaled[2][4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        MmaE4m3(unscaled[i % 2], a[i % 2][i / 2], b[i / 2][0], b[i / 2][1]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float token_scale = *reinterpret_cast<const float*>(
            tokens + (LaneIndex() % 4 * 2 + i % 2) * kRoundedBytes + kRowBytes);
        sums[i / 4][run][i % 4] +=
            unscaled[i / 4][i % 4] * (scales[i / 4][i / 2 % 2] * token_scale);
      }
    }
  }

  uint32_t a[2][4][4];
  float scales[2][2];
};

struct PlainE4m3 : InE4m3<Element::kE4m3> {
  template <int kRuns>
  __device__ HADAL_INLINE void Load(const Params& /*params*/, const std::byte* slots,
                                    AllSums& /*sums*/) {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      tiles::LoadFragments(slots + strip * kSlotBytes, a[strip]);
      scales[strip][0] = scales[strip][1] = tiles::ScaleIn(slots + strip * kSlotBytes);
    }
  }
};

// E2M1 is exact in E4M3, with room to spare. So a row's four scales in a unit become one, the
// largest, and the values take the rest. Only those over 2^14 times smaller lose bits.
struct E2m1AsE4m3 : InE4m3<Element::kE2m1> {
  template <int kRuns>
  __device__ HADAL_INLINE void Load(const Params& /*params*/, const std::byte* slots,
                                    AllSums& /*sums*/) {
    // The largest scale becomes 2^6. With it, WidenE2m1 gives a BF16 that has an E4M3's bits.
    constexpr int kTopScale = 127 + 126 + 6 - 120;
    constexpr int kSumShift = kE2m1ScaleShift + 6 + 24;
    static_assert(kE2m1SumFactor == 0x1p24F);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::byte* unit = slots + i / 2 * kSlotBytes;
      const int half = i % 2;
      uint32_t words[4];
      tiles::LoadQuarter(unit, half, words);
      const uint32_t all =
          reinterpret_cast<const uint32_t*>(unit + kE2m1ScalesOffset)[half * 8 + LaneIndex() / 4];
      const int largest = max(max(all & 255, all >> 8 & 255), max(all >> 16 & 255, all >> 24));
      const int own = all >> 8 * (LaneIndex() % 4) & 255;
      scales[i / 2][half] = __uint_as_float(max(largest - kSumShift, 0) << 23);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        uint32_t pairs[4];
        WidenE2m1(words[k], max(kTopScale - largest + own, 0), pairs);
#pragma unroll
        for (uint32_t& pair : pairs) pair = (pair << 4 & 0x7fff7fffU) | (pair & 0x80008000U);
        a[i / 2][k][half] = PickBytes(pairs[0], pairs[1], 0x7531);
        a[i / 2][k][half + 2] = PickBytes(pairs[2], pairs[3], 0x7531);
      }
    }
  }
};

}  // namespace

const ChipKernels kKernels = {.name = "FP8",
                              .checks_itself = true,
                              .max_tile_bytes = 99 << 10,
                              .fp8_tiles = tiles::RoundAndLaunch<RoundSteps<false>, PlainE4m3>,
                              .mxfp4_tiles = tiles::RoundAndLaunch<RoundSteps<true>, E2m1AsE4m3>};

}  // namespace hadal::gpu::sm89
