// The products with AVX2. The whole source is compiled for it, so it may share no inline function
// with other sources: whatever it calls is a template on its own lanes, or is always inlined.
#include <immintrin.h>

#include "backend/blocks/products-inl.h"
#include "backend/blocks/products.h"
#include "checkpoint/blocks/values.h"

namespace hadal::blocks {
namespace {

struct Avx2Lanes {
  static constexpr int kLanes = 8;
  static constexpr int kVectorsAtOnce = 1;
  using Word [[gnu::vector_size(32)]] = uint32_t;
  using Ints [[gnu::vector_size(32)]] = int32_t;
  using Float [[gnu::vector_size(32)]] = float;

  static HADAL_INLINE Float ToFloat(Word word) {
    return __builtin_convertvector(Ints(word), Float);
  }
  static HADAL_INLINE Float FromBits(Word word) { return Float(word); }
  static HADAL_INLINE Float Half(Word word) {
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(word)),
                                            _mm256_extracti128_si256(__m256i(word), 1)));
  }

  template <int kBytes>
  static HADAL_INLINE Word Load(const std::byte* address) {
    const auto* narrow = reinterpret_cast<const __m128i*>(address);
    if constexpr (kBytes == 1) return Word(_mm256_cvtepu8_epi32(_mm_loadl_epi64(narrow)));
    if constexpr (kBytes == 2) return Word(_mm256_cvtepu16_epi32(_mm_loadu_si128(narrow)));
    return LoadVector<Word>(address);
  }

  template <WeightFormat kFormat>
  static HADAL_INLINE void Translate(Word nibbles, Word& first, Word& second) {
    static constexpr TableWords kTable = TableOf(kFormat);
    const __m256i table = _mm256_broadcastsi128_si256(LoadVector<__m128i>(&kTable));
    first = Word(_mm256_shuffle_epi8(table, __m256i(nibbles & 0x0f0f0f0fU)));
    second = Word(_mm256_shuffle_epi8(table, __m256i(nibbles >> 4 & 0x0f0f0f0fU)));
  }

  // Single loads take half as long as gathers on AMD, and on Intel since its fix for Downfall.
  template <Book kBook>
  static HADAL_INLINE void LookUp(Word low, Word high, Word (&entries)[4]) {
    constexpr int kStart = BookStart(kBook);
    const uint32_t* book = kCodebooks.entries + kStart;
    const __m256i pairs[2] = {_mm256_unpacklo_epi8(__m256i(low), __m256i(high)),
                              _mm256_unpackhi_epi8(__m256i(low), __m256i(high))};
    uint16_t indices[8][4];  // Of lanes 0, 1, 4, 5, 2, 3, 6 and 7.
    __builtin_memcpy(indices, pairs, sizeof(indices));
    asm("" : "+m"(indices));  // Loads are cheaper than extracting them.
    HADAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto at = [&](int place) {
        return _mm256_set1_ps(LoadVector<float>(book + indices[place][i]));
      };
      const __m256 lower = _mm256_blend_ps(_mm256_blend_ps(at(0), at(1), 0x02),
                                           _mm256_blend_ps(at(4), at(5), 0x08), 0x0c);
      const __m256 upper = _mm256_blend_ps(_mm256_blend_ps(at(2), at(3), 0x20),
                                           _mm256_blend_ps(at(6), at(7), 0x80), 0xc0);
      entries[i] = Word(_mm256_blend_ps(lower, upper, 0xf0));
    }
  }

  // The multiplier adds pairs of products in 16 bits. This many such sums fit, or with codes of
  // 8 bits none: those are made signed, and give their signs to the values.
  template <WeightFormat kFormat>
  static constexpr int kSumsIn16Bits = INT16_MAX / (2 * 127 * TypeOf(kFormat).largest_code);

  template <WeightFormat kFormat>
  static constexpr int kZero = kSumsIn16Bits<kFormat> == 0 ? 0 : TypeOf(kFormat).zero;

  template <WeightFormat kFormat>
  static HADAL_INLINE Word Ready(Word codes) {
    return kSumsIn16Bits<kFormat> == 0 ? codes ^ 0x80808080U : codes;
  }

  template <WeightFormat kFormat, int kWords>
  static HADAL_INLINE Ints AddDots(Ints sums, const Word* codes, const int8_t* values) {
    constexpr int kRun = kSumsIn16Bits<kFormat>;
    __m256i pairs = {};
    HADAL_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const auto w = __m256i(codes[i]);
      const auto x = __m256i(_mm256_set1_ps(LoadVector<float>(values + 4 * i)));
      pairs = _mm256_add_epi16(
          pairs, kRun == 0 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                           : _mm256_maddubs_epi16(w, x));
      if ((i + 1) % (kRun == 0 ? 1 : kRun) != 0 && i + 1 < kWords) continue;
      sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
      pairs = __m256i{};
    }
    return sums;
  }
};

}  // namespace

const Products kAvx2Products = {Multiply<Avx2Lanes>, Round<Avx2Lanes>};

}  // namespace hadal::blocks
