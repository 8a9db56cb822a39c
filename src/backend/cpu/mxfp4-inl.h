// Products of MXFP4 weights and 8-bit activations. Included once for each instruction set.
//
// Twice an E2M1 value is an integer, so a block of 32 columns is an exact integer dot product and
// then one float multiply-add. Each 32-bit lane holds four weights of one row.
//
// With few tokens a block is decoded into registers. With more, a strip of blocks is decoded into
// the first-level cache and tiles of tokens pass over it, which takes fewer loads for each product.
// Both add the same terms in the same order.
#if defined(HADAL_CPU_MXFP4_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HADAL_CPU_MXFP4_INL_H_
#undef HADAL_CPU_MXFP4_INL_H_
#else
#define HADAL_CPU_MXFP4_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "backend/cpu/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hadal::cpu::HWY_NAMESPACE {

using IntTag = hn::Rebind<int32_t, FloatTag>;
using Ints = hn::Vec<IntTag>;
inline constexpr IntTag kInts;

inline constexpr int kBlockWords = 4;  // Of one row, as stored.
inline constexpr int kBlockBytes = kPanelRows * kMxfp4GroupSize / 2;

// The byte multipliers want one side unsigned, so each doubled value has this added.
inline constexpr int kWeightOffset = 12;
alignas(16) inline constexpr uint8_t kUnsignedWeights[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                             12, 11, 10, 9,  8,  6,  4,  0};

// Three steps make a dot product in each lane: start from BlockOffset(), AddProducts() of four
// bytes at a time, and FinishSums().
#if HWY_ARCH_X86 && (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)

// A lane is two 16-bit sums. They may wrap on the way, but with the offset in them each ends within
// 16 * 12 * 127, which fits.
HWY_INLINE int32_t BlockOffset(int first_pairs, int second_pairs) {
  return static_cast<uint16_t>(first_pairs) | static_cast<uint32_t>(second_pairs) << 16;
}

// Keeps the compiler from regrouping a chain of sums into a tree, which would not fit the
// registers.
HWY_INLINE Ints InOrder(Ints sums) {
  asm("" : "+v"(sums.raw));
  return sums;
}

#if HWY_TARGET == HWY_AVX2
HWY_INLINE Ints AddProducts(Ints sums, Ints weights, Ints x) {
  return InOrder(Ints{_mm256_add_epi16(sums.raw, _mm256_maddubs_epi16(weights.raw, x.raw))});
}
HWY_INLINE Ints FinishSums(Ints sums) {
  return Ints{_mm256_madd_epi16(sums.raw, _mm256_set1_epi16(1))};
}
#else
HWY_INLINE Ints AddProducts(Ints sums, Ints weights, Ints x) {
  return InOrder(Ints{_mm512_add_epi16(sums.raw, _mm512_maddubs_epi16(weights.raw, x.raw))});
}
HWY_INLINE Ints FinishSums(Ints sums) {
  return Ints{_mm512_madd_epi16(sums.raw, _mm512_set1_epi16(1))};
}
#endif

#else

HWY_INLINE int32_t BlockOffset(int first_pairs, int second_pairs) {
  return first_pairs + second_pairs;
}

HWY_INLINE Ints AddProducts(Ints sums, Ints weights, Ints x) {
#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX3_DL
  // Highway 1.0 checks the processor for this instruction, but does not enable its intrinsic.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(x.raw));
  return sums;
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sums = hn::Add(sums, hn::Mul(hn::ShiftRight<24>(hn::ShiftLeftSame(weights, shift)),
                                 hn::ShiftRight<24>(hn::ShiftLeftSame(x, shift))));
  }
  return sums;
#endif
}
HWY_INLINE Ints FinishSums(Ints sums) { return sums; }

#endif

// The weights whose codes are in the low nibbles.
HWY_INLINE Ints LookUpWeights(Ints bytes) {
  const Ints codes = hn::And(bytes, hn::Set(kInts, 0x0f0f0f0f));
#if HWY_TARGET == HWY_SCALAR
  auto lanes = std::bit_cast<std::array<uint8_t, 4>>(hn::GetLane(codes));
  for (uint8_t& lane : lanes) lane = kUnsignedWeights[lane];
  return hn::Set(kInts, std::bit_cast<int32_t>(lanes));
#else
  const auto* table = reinterpret_cast<const int32_t*>(kUnsignedWeights);
  return hn::TableLookupBytes(hn::LoadDup128(kInts, table), codes);
#endif
}

// As a float, which is a little faster on Zen 3.
HWY_INLINE Ints BroadcastFour(const void* bytes) {
  float four;
  std::memcpy(&four, bytes, sizeof(four));
  return hn::BitCast(kInts, hn::Set(kFloats, four));
}

inline void Quantize(const float* x, int num_blocks, Int8Block* blocks) {
  constexpr int kSize = kMxfp4GroupSize;
  for (Int8Block* block = blocks; block < blocks + num_blocks; ++block, x += kSize) {
    Floats magnitudes = hn::Set(kFloats, 1e-30F);
    for (int i = 0; i < kSize; i += kLanes) {
      magnitudes = hn::Max(magnitudes, hn::Abs(hn::LoadU(kFloats, x + i)));
    }
    const float step = hn::GetLane(hn::MaxOfLanes(kFloats, magnitudes)) / 127;
    HWY_ALIGN int32_t rounded[kSize];
    for (int i = 0; i < kSize; i += kLanes) {
      const Ints nearest =
          hn::NearestInt(hn::Mul(hn::LoadU(kFloats, x + i), hn::Set(kFloats, 1 / step)));
      // Only NaN and infinity, as in padding rows, go out of range.
      hn::Store(hn::Max(hn::Min(nearest, hn::Set(kInts, 127)), hn::Set(kInts, -127)), kInts,
                rounded + i);
    }
    std::array<int, 2> sums = {};  // Of the first and the second pairs of bytes in each four.
    for (int i = 0; i < kSize / 2; ++i) {
      block->even[i] = static_cast<int8_t>(rounded[2 * i]);
      block->odd[i] = static_cast<int8_t>(rounded[2 * i + 1]);
      sums[i / 2 % 2] += rounded[2 * i] + rounded[2 * i + 1];
    }
    block->offset = BlockOffset(-kWeightOffset * sums[0], -kWeightOffset * sums[1]);
    block->scale = step / 2;
  }
}

HWY_INLINE Floats LoadScales(const uint8_t* exponents) {
  const auto codes = hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), exponents);
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::PromoteTo(kInts, codes)));
}

HWY_INLINE void AddScaledSums(Ints sums, Floats scales, const Int8Block& input, float* out) {
  const Floats factors = hn::Mul(scales, hn::Set(kFloats, input.scale));
  hn::StoreU(hn::MulAdd(hn::ConvertTo(kFloats, FinishSums(sums)), factors, hn::LoadU(kFloats, out)),
             kFloats, out);
}

// One block of columns of kVectors * kLanes rows. Its weights stay in registers for all tokens.
template <int kVectors>
HWY_INLINE void MultiplyBlock(const int32_t* packed, const uint8_t* exponents,
                              const Int8Block* const* x, int block, int num_tokens, float* tile) {
  Ints even[kVectors][kBlockWords];
  Ints odd[kVectors][kBlockWords];
  Floats scales[kVectors];
#pragma GCC unroll 2
  for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 4
    for (int word = 0; word < kBlockWords; ++word) {
      const Ints bytes = hn::LoadU(kInts, packed + word * kPanelRows + v * kLanes);
      even[v][word] = LookUpWeights(bytes);
      odd[v][word] = LookUpWeights(hn::ShiftRight<4>(bytes));
    }
    scales[v] = LoadScales(exponents + v * kLanes);
  }
  for (const Int8Block* const* end = x + num_tokens; x != end; ++x, tile += kPanelRows) {
    const Int8Block& input = (*x)[block];
    Ints sums[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) sums[v] = BroadcastFour(&input.offset);
#pragma GCC unroll 4
    for (int word = 0; word < kBlockWords; ++word) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = AddProducts(sums[v], even[v][word], BroadcastFour(input.even + 4 * word));
        sums[v] = AddProducts(sums[v], odd[v][word], BroadcastFour(input.odd + 4 * word));
      }
    }
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) AddScaledSums(sums[v], scales[v], input, tile + v * kLanes);
  }
}

template <bool kOneToken>
HWY_NOINLINE void MultiplyBlocks(const Panel& panel, const Int8Block* const* x, int num_tokens,
                                 float* tile) {
  constexpr int kVectors = kLanes == 16 ? 2 : 1;
  const auto* packed = reinterpret_cast<const int32_t*>(panel.values);
  const auto* exponents = reinterpret_cast<const uint8_t*>(panel.scales);
  const int num_blocks = panel.cols / kMxfp4GroupSize;
  for (int block = 0; block < num_blocks; ++block) {
    for (int line = 0; line < kBlockBytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(packed) + kPrefetchBytes + line);
    }
    __builtin_prefetch(exponents + 8 * kPanelRows);
#pragma GCC unroll 4
    for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
      MultiplyBlock<kVectors>(packed + row, exponents + row, x, block, kOneToken ? 1 : num_tokens,
                              tile + row);
    }
    constexpr int kBlockWords = kBlockBytes / sizeof(*packed);
    packed += kBlockWords;
    exponents += kPanelRows;
  }
}

inline constexpr int kMinTokensForStrips = kLanes == 16 ? 16 : 8;  // Measured on a Xeon and Zen 3.
inline constexpr int kStripBlocks = 8;
inline constexpr int kTileTokens = 4;
inline constexpr int kTileVectors = 2;

struct alignas(64) DecodedBlock {
  int32_t even[kBlockWords][kPanelRows];
  int32_t odd[kBlockWords][kPanelRows];
  float scales[kPanelRows];
};

HWY_INLINE void DecodeBlock(const int32_t* packed, const uint8_t* exponents, DecodedBlock& out) {
  for (int row = 0; row < kPanelRows; row += kLanes) {
    for (int word = 0; word < kBlockWords; ++word) {
      const Ints bytes = hn::LoadU(kInts, packed + word * kPanelRows + row);
      hn::Store(LookUpWeights(bytes), kInts, out.even[word] + row);
      hn::Store(LookUpWeights(hn::ShiftRight<4>(bytes)), kInts, out.odd[word] + row);
    }
    hn::Store(LoadScales(exponents + row), kFloats, out.scales + row);
  }
}

// kTileVectors * kLanes rows of one block, from `row` on, with block `index` of each token.
template <int kTokens>
HWY_INLINE void MultiplyDecoded(const DecodedBlock& block, int row, const Int8Block* const* x,
                                int index, float* tile) {
  Ints sums[kTokens][kTileVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kTokens; ++i) {
#pragma GCC unroll 2
    for (int v = 0; v < kTileVectors; ++v) sums[i][v] = BroadcastFour(&x[i][index].offset);
  }
#pragma GCC unroll 8
  for (int step = 0; step < 2 * kBlockWords; ++step) {
    const int word = step / 2;
    const int32_t* decoded = (step % 2 == 0 ? block.even : block.odd)[word] + row;
    Ints weights[kTileVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kTileVectors; ++v) weights[v] = hn::Load(kInts, decoded + v * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kTokens; ++i) {
      const Int8Block& input = x[i][index];
      const Ints four = BroadcastFour((step % 2 == 0 ? input.even : input.odd) + 4 * word);
#pragma GCC unroll 2
      for (int v = 0; v < kTileVectors; ++v) sums[i][v] = AddProducts(sums[i][v], weights[v], four);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTokens; ++i) {
#pragma GCC unroll 2
    for (int v = 0; v < kTileVectors; ++v) {
      AddScaledSums(sums[i][v], hn::Load(kFloats, block.scales + row + v * kLanes), x[i][index],
                    tile + i * kPanelRows + row + v * kLanes);
    }
  }
}

// Blocks from `first_block` on, in tiles of kTokens tokens and then in one smaller tile.
template <int kTokens>
HWY_NOINLINE void MultiplyDecodedStrip(std::span<const DecodedBlock> strip, int first_block,
                                       std::span<const Int8Block* const> x, float* tile,
                                       Lookahead lookahead) {
  const auto* ahead = static_cast<const char*>(lookahead.next);
  for (; x.size() >= kTokens; x = x.subspan(kTokens), tile += kTokens * kPanelRows) {
    const Int8Block* inputs[kTokens];
    for (int i = 0; i < kTokens; ++i) inputs[i] = x[i] + first_block;
    for (size_t block = 0; block < strip.size(); ++block) {
#pragma GCC unroll 1
      for (int row = 0; row < kPanelRows; row += kTileVectors * kLanes) {
        __builtin_prefetch(ahead);
        ahead += lookahead.step_bytes;
        MultiplyDecoded<kTokens>(strip[block], row, inputs, block, tile);
      }
    }
  }
  if constexpr (kTokens > 1) {
    MultiplyDecodedStrip<kTokens - 1>(strip, first_block, x, tile, {ahead, lookahead.step_bytes});
  }
}

inline void MultiplyStrips(const Panel& panel, std::span<const Int8Block* const> x, float* tile) {
  const auto* exponents = reinterpret_cast<const uint8_t*>(panel.scales);
  const int num_blocks = panel.cols / kMxfp4GroupSize;
  const int num_tiles = CeilDiv<int>(x.size(), kTileTokens) * kPanelVectors / kTileVectors;
  std::array<DecodedBlock, kStripBlocks> strip;
  for (int first = 0; first < num_blocks; first += kStripBlocks) {
    const int end = std::min(first + kStripBlocks, num_blocks);
    for (int block = first; block < end; ++block) {
      __builtin_prefetch(exponents + (block + kStripBlocks) * kPanelRows);
      DecodeBlock(reinterpret_cast<const int32_t*>(panel.values + block * kBlockBytes),
                  exponents + block * kPanelRows, strip[block - first]);
    }
    MultiplyDecodedStrip<kTileTokens>(
        std::span(strip).first(end - first), first, x, tile,
        {panel.values + end * kBlockBytes, CeilDiv(kBlockBytes, num_tiles)});
  }
}

inline void MultiplyMxfp4(const Panel& panel, const Int8Block* const* x, int num_tokens,
                          float* tile) {
  std::fill_n(tile, num_tokens * kPanelRows, 0.0F);
  if (num_tokens == 1) return MultiplyBlocks<true>(panel, x, 1, tile);
  if (num_tokens < kMinTokensForStrips) return MultiplyBlocks<false>(panel, x, num_tokens, tile);
  MultiplyStrips(panel, {x, x + num_tokens}, tile);
}

}  // namespace hadal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
