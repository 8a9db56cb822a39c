// The products with AVX2. The whole source is compiled for it, so it may share no inline function
// with other sources: whatever it calls is a template on its own lanes, or is always inlined.
#include <immintrin.h>

#include "backend/blocks/products-inl.h"
#include "backend/blocks/products.h"
#include "checkpoint/blocks/codebooks.h"
#include "checkpoint/blocks/values.h"

namespace hadal::blocks {
namespace {

// A codebook with each entry in every lane. Larger ones would crowd the first-level cache.
constexpr int kMostWideEntries = 512;

template <Book kBook>
struct alignas(64) WideBook {
  constexpr WideBook() {
    const Codebooks books = SpreadCodebooks();
    for (int i = 0; i < 8 * BookSize(kBook); ++i)
      words[i] = books.entries[BookStart(kBook) + i / 8];
  }

  uint32_t words[8 * BookSize(kBook)] = {};
};

template <Book kBook>
constexpr WideBook<kBook> kWideBook;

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
    // Of the other nibble only the top bit matters, which the tables of eight never set.
    constexpr Table kName = TypeOf(kFormat).table;
    constexpr uint32_t kMask = kName == Table::kIq1 || kName == Table::kIq2 ? ~0U : 0x0f0f0f0fU;
    first = Word(_mm256_shuffle_epi8(table, __m256i(nibbles & kMask)));
    second = Word(_mm256_shuffle_epi8(table, __m256i(nibbles >> 4 & kMask)));
  }

  // Gathers are slow on AMD, and on Intel since its fix for Downfall. So entries are loaded one by
  // one and blended, which from a WideBook takes a single instruction.
  template <Book kBook>
  static HADAL_INLINE void LookUp(Word low, Word high, Word (&entries)[4]) {
    constexpr bool kWide = BookSize(kBook) <= kMostWideEntries;
    constexpr int kStart = BookStart(kBook);
    constexpr int kShift = kWide ? 5 : 2;
    const __m256i pairs[2] = {
        _mm256_slli_epi16(_mm256_unpacklo_epi8(__m256i(low), __m256i(high)), kShift),
        _mm256_slli_epi16(_mm256_unpackhi_epi8(__m256i(low), __m256i(high)), kShift)};
    uint16_t offsets[8][4];  // Of lanes 0, 1, 4, 5, 2, 3, 6 and 7.
    __builtin_memcpy(offsets, pairs, sizeof(offsets));
    asm("" : "+m"(offsets));  // Loads are cheaper than extracting them.
    HADAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto at = [&](int place) {
        if constexpr (kWide) {
          return LoadVector<__m256>(reinterpret_cast<const char*>(&kWideBook<kBook>) +
                                    offsets[place][i]);
        } else {
          return _mm256_set1_ps(LoadVector<float>(
              reinterpret_cast<const char*>(kCodebooks.entries + kStart) + offsets[place][i]));
        }
      };
      __m256 all = _mm256_blend_ps(at(0), at(1), 0x02);
      all = _mm256_blend_ps(all, at(4), 0x04);
      all = _mm256_blend_ps(all, at(5), 0x08);
      all = _mm256_blend_ps(all, at(2), 0x10);
      all = _mm256_blend_ps(all, at(3), 0x20);
      all = _mm256_blend_ps(all, at(6), 0x40);
      entries[i] = Word(_mm256_blend_ps(all, at(7), 0x80));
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
