// The products with AVX-512, VNNI and VBMI, under the same rule as avx2.cc.

// GCC 12 warns about its own AVX-512 intrinsics (GCC bug 105593).
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "backend/blocks/products-inl.h"
#include "backend/blocks/products.h"
#include "checkpoint/blocks/codebooks.h"

namespace hadal::blocks {
namespace {

// Byte permutations look up 64 indices at once, far sooner than gathers. So an entry is folded into
// two bytes, each from two of its own, of which the second is shifted up by this much.
constexpr int FoldShift(Book book) { return EntryValues(book) == 8 ? 2 : 4; }

struct alignas(64) FoldedCodebooks {
  uint8_t bytes[2][BookStart(Book::kNone)];
};

constexpr FoldedCodebooks kFoldedCodebooks = [] {
  const Codebooks books = SpreadCodebooks();
  FoldedCodebooks folded = {};
  for (int i = 0; i < BookStart(Book::kNone); ++i) {
    const int shift = FoldShift(i < BookStart(Book::kIq3Xxs) ? Book::kIq1 : Book::kIq3Xxs);
    for (int half = 0; half < 2; ++half) {
      const uint32_t pair = books.entries[i] >> 16 * half;
      folded.bytes[half][i] = (pair & 255) | (pair >> 8 & 255) << shift;
    }
  }
  return folded;
}();

struct Avx512Lanes {
  static constexpr int kLanes = 16;
  static constexpr int kVectorsAtOnce = 2;
  using Word [[gnu::vector_size(64)]] = uint32_t;
  using Ints [[gnu::vector_size(64)]] = int32_t;
  using Float [[gnu::vector_size(64)]] = float;

  static HADAL_INLINE Float ToFloat(Word word) {
    return __builtin_convertvector(Ints(word), Float);
  }
  static HADAL_INLINE Float FromBits(Word word) { return Float(word); }
  static HADAL_INLINE Float Half(Word word) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(word)));
  }

  template <int kBytes>
  static HADAL_INLINE Word Load(const std::byte* address) {
    if constexpr (kBytes == 1) return Word(_mm512_cvtepu8_epi32(LoadVector<__m128i>(address)));
    if constexpr (kBytes == 2) return Word(_mm512_cvtepu16_epi32(LoadVector<__m256i>(address)));
    return LoadVector<Word>(address);
  }

  // The table repeats, so the bits above a nibble do not matter.
  template <WeightFormat kFormat>
  static HADAL_INLINE void Translate(Word nibbles, Word& first, Word& second) {
    static constexpr TableWords kTable = TableOf(kFormat);
    const __m512i table = _mm512_broadcast_i32x4(LoadVector<__m128i>(&kTable));
    first = Word(_mm512_permutexvar_epi8(__m512i(nibbles), table));
    second = Word(_mm512_permutexvar_epi8(__m512i(nibbles >> 4), table));
  }

  template <int kSize>
  static HADAL_INLINE __m512i LookUpBytes(const uint8_t* table, __m512i low, __m512i high) {
    if constexpr (kSize == 128) {
      return _mm512_permutex2var_epi8(LoadVector<__m512i>(table), low,
                                      LoadVector<__m512i>(table + 64));
    } else {
      const __mmask64 upper = kSize == 256
                                  ? _mm512_movepi8_mask(low)
                                  : _mm512_test_epi8_mask(high, _mm512_set1_epi8(kSize / 512));
      return _mm512_mask_blend_epi8(upper, LookUpBytes<kSize / 2>(table, low, high),
                                    LookUpBytes<kSize / 2>(table + kSize / 2, low, high));
    }
  }

  template <Book kBook>
  static HADAL_INLINE void LookUp(Word low, Word high, Word (&entries)[4]) {
    constexpr int kStart = BookStart(kBook);
    constexpr uint64_t kShift = FoldShift(kBook);
    constexpr __mmask64 kUpperHalves = 0xccccccccccccccccULL;
    __m512i folded[2];
    HADAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      folded[half] = LookUpBytes<BookSize(kBook)>(kFoldedCodebooks.bytes[half] + kStart,
                                                  __m512i(low), __m512i(high));
    }
    HADAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      // For each byte of two lanes, the bit at which it starts.
      const __m512i starts = _mm512_set1_epi64(0x2020202000000000ULL + 0x0808080808080808ULL * i +
                                               0x0100010001000100ULL * kShift);
      const __m512i bytes = _mm512_mask_multishift_epi64_epi8(
          _mm512_multishift_epi64_epi8(starts, folded[0]), kUpperHalves, starts, folded[1]);
      entries[i] = Word(bytes) & (kShift == 2 ? 0x33333333U : 0x0f0f0f0fU);
    }
  }

  template <WeightFormat kFormat>
  static constexpr int kZero = TypeOf(kFormat).zero;

  template <WeightFormat>
  static HADAL_INLINE Word Ready(Word codes) {
    return codes;
  }

  template <WeightFormat, int kWords>
  static HADAL_INLINE Ints AddDots(Ints sums, const Word* codes, const int8_t* values) {
    HADAL_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const __m512i x = _mm512_set1_epi32(LoadVector<int32_t>(values + 4 * i));
      sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes[i]), x));
    }
    return sums;
  }
};

}  // namespace

const Products kAvx512Products = {Multiply<Avx512Lanes>, Round<Avx512Lanes>};

}  // namespace hadal::blocks
