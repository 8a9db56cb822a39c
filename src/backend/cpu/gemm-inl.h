// Products in float32. Included once for each instruction set.
//
// A tile of sums stays in registers while each step broadcasts one value of each left row and loads
// a few vectors from the right. With few tokens the right side is the stored weights, and memory
// bounds the speed. With more, the weights are decoded once, and multiply-adds bound it.
#if defined(HADAL_CPU_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HADAL_CPU_GEMM_INL_H_
#undef HADAL_CPU_GEMM_INL_H_
#else
#define HADAL_CPU_GEMM_INL_H_
#endif

#include <algorithm>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hadal::cpu::HWY_NAMESPACE {

inline constexpr int kPanelVectors = kPanelRows / kLanes;

// AVX-512 has 32 registers and AVX2 has 16.
inline constexpr int kTileRows = kLanes == 16 ? 8 : 6;
inline constexpr int kMaxUndecodedTokens = kLanes == 16 ? 4 : std::max(12 / kPanelVectors, 1);

// The hardware's prefetcher stops at page edges, and does not run far enough ahead.
inline constexpr int kPrefetchBytes = 2048;

// Each step of a tile prefetches one address, so that memory is busy for as long as the
// multipliers.
struct Lookahead {
  const void* next;
  int64_t step_bytes;
};

// c = factor * (a times b), added to the old c if the Gemm says so.
template <typename Values, int kRows, int kVectors>
HWY_INLINE void MultiplyTile(const Gemm& gemm, const float* const* a,
                             const typename Values::Stored* b, float factor, float* c,
                             Lookahead& lookahead) {
  Floats sums[kRows][kVectors];
  const float* rows[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    rows[i] = a[i];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::Zero(kFloats);
  }
  const int64_t step = gemm.a_step;
  const int64_t b_stride = gemm.b_stride;
  const int64_t end = gemm.depth * step;
  const auto* ahead = static_cast<const char*>(lookahead.next);
  const int64_t ahead_step = lookahead.step_bytes;
#pragma GCC unroll 2
  for (int64_t k = 0; k != end; k += step, b += b_stride, ahead += ahead_step) {
    __builtin_prefetch(ahead);
    Floats right[kVectors];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) right[j] = Values::Load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Floats left = hn::Set(kFloats, rows[i][k]);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(left, right[j], sums[i][j]);
    }
  }
  lookahead.next = ahead;
  const bool accumulate = gemm.accumulate;
  const int64_t c_stride = gemm.c_stride;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      float* out = c + i * c_stride + j * kLanes;
      const Floats old = accumulate ? hn::LoadU(kFloats, out) : hn::Zero(kFloats);
      hn::StoreU(hn::MulAdd(sums[i][j], hn::Set(kFloats, factor), old), kFloats, out);
    }
  }
}

// Rows from `row` on, in tiles of kRows and then in one smaller tile.
template <typename Values, int kRows, int kVectors>
void MultiplyStrip(const Gemm& gemm, int row, const typename Values::Stored* b, float factor,
                   float* c, Lookahead& lookahead) {
  for (; row + kRows <= gemm.rows; row += kRows) {
    MultiplyTile<Values, kRows, kVectors>(gemm, gemm.a + row, b, factor, c + row * gemm.c_stride,
                                          lookahead);
  }
  if constexpr (kRows > 1) {
    if (row < gemm.rows)
      MultiplyStrip<Values, kRows - 1, kVectors>(gemm, row, b, factor, c, lookahead);
  }
}

inline void MultiplyLookingAhead(const Gemm& gemm, Lookahead lookahead) {
  int col = 0;
  for (; col + 2 * kLanes <= gemm.cols; col += 2 * kLanes) {
    MultiplyStrip<F32Values, kTileRows, 2>(gemm, 0, gemm.b + col, 1, gemm.c + col, lookahead);
  }
  if (col < gemm.cols) {
    MultiplyStrip<F32Values, kTileRows, 1>(gemm, 0, gemm.b + col, 1, gemm.c + col, lookahead);
  }
}

inline void Multiply(const Gemm& gemm) { MultiplyLookingAhead(gemm, {gemm.b, 0}); }

template <typename Values>
void MultiplyPanel(const Panel& panel, const float* const* x, int num_tokens, float* tile) {
  using Stored = typename Values::Stored;
  constexpr int kDepth = kFp8BlockSize;
  constexpr int kColumnBytes = kPanelRows * sizeof(Stored);
  const int num_tiles = CeilDiv(num_tokens, kTileRows) * kPanelVectors / 2;
  const auto* scales = reinterpret_cast<const float*>(panel.scales);
  HWY_ALIGN float decoded[kDepth * kPanelRows];
  const float* rows[kTokenBlock];
  Gemm gemm = {.rows = num_tokens,
               .cols = kPanelRows,
               .a = rows,
               .b = decoded,
               .b_stride = kPanelRows,
               .c = tile,
               .c_stride = kPanelRows};
  const bool small_blocks = panel.format == WeightFormat::kFp8SmallBlock;
  const bool has_blocks = small_blocks || panel.format == WeightFormat::kFp8Block;
  const int depth = small_blocks ? kFp8SmallBlockSize : kDepth;
  for (int first = 0, block = 0; first < panel.cols; first += depth, ++block) {
    const auto* values = reinterpret_cast<const Stored*>(panel.values) + first * kPanelRows;
    const float scale = has_blocks ? scales[block] : 1;
    for (int token = 0; token < num_tokens; ++token) rows[token] = x[token] + first;
    gemm.depth = std::min(depth, panel.cols - first);
    gemm.accumulate = first > 0;
    if (num_tokens <= kMaxUndecodedTokens) {
      constexpr int kPrefetchValues = kPrefetchBytes / sizeof(Stored);
      Lookahead lookahead = {values + kPrefetchValues, kColumnBytes};
      MultiplyStrip<Values, kMaxUndecodedTokens, kPanelVectors>(
          gemm, 0, values, scale * Values::kFactor, tile, lookahead);
    } else {
      DecodeValues<Values>(values, gemm.depth * kPanelRows, scale, decoded);
      MultiplyLookingAhead(gemm, {values + kDepth * kPanelRows, CeilDiv(kColumnBytes, num_tiles)});
    }
  }
  if (panel.format != WeightFormat::kFp8Channel) return;
  for (int i = 0; i < num_tokens * kPanelRows; i += kLanes) {
    const Floats row_scales = hn::LoadU(kFloats, scales + i % kPanelRows);
    hn::StoreU(hn::Mul(hn::LoadU(kFloats, tile + i), row_scales), kFloats, tile + i);
  }
}

inline void MultiplyFloats(const Panel& panel, const float* const* x, int num_tokens, float* tile) {
  switch (panel.format) {
    case WeightFormat::kF32:
      return MultiplyPanel<F32Values>(panel, x, num_tokens, tile);
    case WeightFormat::kBf16:
      return MultiplyPanel<HalfValues<hwy::bfloat16_t>>(panel, x, num_tokens, tile);
    case WeightFormat::kF16:
      return MultiplyPanel<HalfValues<hwy::float16_t>>(panel, x, num_tokens, tile);
    case WeightFormat::kFp8Block:
    case WeightFormat::kFp8SmallBlock:
    case WeightFormat::kFp8Channel:
      return MultiplyPanel<E4m3Values>(panel, x, num_tokens, tile);
    default:
      HWY_ABORT("this format takes 8-bit inputs");
  }
}

}  // namespace hadal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
