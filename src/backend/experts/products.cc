// Each instruction set gives products-inl.h these primitives:
//   LookUp       byte i is byte indices[i] of the same 16 bytes of `table`, or 0 if bit 7 is set
//   DecodeE2m1   two of each 16 bits' four weights, as entries of kE2m1Table
//   Permute      lane i is lane indices[i]
//   AddDots      each lane adds its products of unsigned weight bytes and signed input bytes
//   WidenHalves  F16 values to two vectors of floats
//   MulAdd
// and tile_products-inl.h these:
//   PermuteShorts  16-bit lane i is lane indices[i] % 32
//   MatrixUnit     sums of [rows, tokens], which start at 0
#include "backend/experts/products.h"

#if defined(__x86_64__)
// GCC 12 warns about its own AVX-512 intrinsics (GCC bug 105593).
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/numeric.h"

namespace hadal::experts {
namespace {

// Whether a prepared unit has its even columns first, since the weights are decoded that way.
constexpr bool SplitsEvenAndOdd(Element element) {
  return element == Element::kBf16 || element == Element::kE4m3 || element == Element::kE4m3Small;
}

constexpr int BytesOfUnit(Element element) {
  return UnitBytes(element) + (element == Element::kE4m3Small ? kSmallScales * sizeof(float) : 0);
}

// Twice each value, plus Int8Unit::kWeightOffset.
constexpr uint32_t kE2m1Table[4] = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};

// Where the codes for the two bytes of a 16-bit lane lie in it (see InterleaveE2m1). A code has the
// bits of `mask` from the byte that starts at bit `low`, and the others from that at bit `high`.
struct E2m1Fields {
  int low[2];
  int high[2];
  uint32_t mask[2];

  constexpr uint32_t Masks() const { return (mask[0] | mask[1] << 8) * 0x00010001; }
  // For each byte of 64 bits.
  static constexpr uint64_t Starts(const int (&starts)[2]) {
    return (starts[0] | starts[1] << 8) * 0x0001000100010001ULL + 0x3030202010100000ULL;
  }
};
constexpr E2m1Fields kE2m1Fields[2] = {{{0, 6}, {6, 12}, {7, 7}}, {{3, 10}, {9, 11}, {7, 3}}};

#define HADAL_VECTOR_TYPES(bytes)                      \
  constexpr int kBytes = bytes;                        \
  using Words [[gnu::vector_size(kBytes)]] = uint32_t; \
  using Ints [[gnu::vector_size(kBytes)]] = int32_t;   \
  using Shorts [[gnu::vector_size(kBytes)]] = int16_t; \
  using Floats [[gnu::vector_size(kBytes)]] = float

// As wide as AVX-512, so that any machine can test that width.
namespace portable {

#define HADAL_TARGET
HADAL_VECTOR_TYPES(64);
using Bytes [[gnu::vector_size(kBytes)]] = uint8_t;
using Halves [[gnu::vector_size(kBytes)]] = uint16_t;

inline Words LookUp(Words table, Words indices) {
  Bytes found = {};
  for (int i = 0; i < kBytes; ++i) {
    const int index = Bytes(indices)[i];
    if (index < 128) found[i] = Bytes(table)[i / 16 * 16 + index % 16];
  }
  return Words(found);
}
inline Words DecodeE2m1(Words w, const E2m1Fields& fields) {
  Bytes found = {};
  for (int i = 0; i < kBytes; ++i) {
    const uint64_t bits = w[i / 8 * 2] | uint64_t{w[i / 8 * 2 + 1]} << 32;
    const auto field = [&](const int(&starts)[2]) {
      return bits >> (E2m1Fields::Starts(starts) >> (i % 8 * 8) & 63);
    };
    const uint32_t mask = fields.Masks() >> (i % 4 * 8);
    const uint64_t code = ((field(fields.low) & mask) | (field(fields.high) & ~mask)) & 15;
    found[i] = kE2m1Table[code / 4] >> (code % 4 * 8);
  }
  return Words(found);
}
inline Words Permute(Words values, Words indices) {
  Words found = {};
  for (int i = 0; i < kBytes / 4; ++i) found[i] = values[indices[i]];
  return found;
}
inline Ints AddDots(Ints sums, Words w0, Words x0, Words w1, Words x1) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += Ints(w0 << shift >> 24) * (Ints(x0 << shift) >> 24);
    sums += Ints(w1 << shift >> 24) * (Ints(x1 << shift) >> 24);
  }
  return sums;
}
inline void WidenHalves(Words halves, Floats* out) {
  constexpr int kHalf = kBytes / 4;
  for (int i = 0; i < 2 * kHalf; ++i) out[i / kHalf][i % kHalf] = F16ToFloat(Shorts(halves)[i]);
}
inline Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

inline Halves PermuteShorts(Halves values, Halves indices) {
  Halves found = {};
  for (int i = 0; i < kBytes / 2; ++i) found[i] = values[indices[i] % 32];
  return found;
}

class MatrixUnit {
 public:
  void Add(const Words (&weights)[kTilesPerUnit][kStripRows], const TileUnit& input) {
    for (int i = 0; i < kTilesPerUnit * Int8Unit::kGroups; ++i) {
      const int tile = i / Int8Unit::kGroups;
      const int group = i % Int8Unit::kGroups;
      Words x;
      std::memcpy(&x, input.pairs[tile][group], kBytes);
      for (int row = 0; row < kStripRows; ++row) {
        const uint32_t w = weights[tile][row][group];
        sums_[row] +=
            Bf16ToFloat(w) * Floats(x << 16) + Bf16ToFloat(w >> 16) * Floats(x >> 16 << 16);
      }
    }
  }
  void Store(Floats* sums) const { std::memcpy(sums, sums_, sizeof(sums_)); }

 private:
  Floats sums_[kStripRows] = {};
};

#include "backend/experts/products-inl.h"
#include "backend/experts/tile_products-inl.h"
#undef HADAL_TARGET

constexpr Products kProducts = {"portable", Multiply, MultiplyTiles, Checksum,
                                &blocks::kPortableProducts};

}  // namespace portable

#if defined(__x86_64__)

namespace avx2 {

#define HADAL_TARGET [[gnu::target("avx2,fma,f16c")]]
HADAL_VECTOR_TYPES(32);

HADAL_TARGET inline Words LookUp(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
HADAL_TARGET inline Words MoveBits(Words w, int from, int to, uint32_t mask) {
  return (from > to ? w >> (from - to) : w << (to - from)) & (mask << to) * 0x00010001;
}
HADAL_TARGET inline Words DecodeE2m1(Words w, const E2m1Fields& fields) {
  Words codes = {};
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i) {
    codes |= MoveBits(w, fields.low[i], 8 * i, fields.mask[i]) |
             MoveBits(w, fields.high[i], 8 * i, 15 & ~fields.mask[i]);
  }
  const __m128i table = _mm_loadu_si128(reinterpret_cast<const __m128i*>(kE2m1Table));
  return LookUp(Words(_mm256_broadcastsi128_si256(table)), codes);
}
HADAL_TARGET inline Words Permute(Words values, Words indices) {
  return Words(_mm256_permutevar8x32_epi32(__m256i(values), __m256i(indices)));
}
// Four products are at most 4 * 24 * 127, which fits 16 bits.
HADAL_TARGET inline Ints AddDots(Ints sums, Words w0, Words x0, Words w1, Words x1) {
  const __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(w0), __m256i(x0)),
                                         _mm256_maddubs_epi16(__m256i(w1), __m256i(x1)));
  return sums + Ints(_mm256_madd_epi16(fours, _mm256_set1_epi16(1)));
}
HADAL_TARGET inline void WidenHalves(Words halves, Floats* out) {
  out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
  out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
}
HADAL_TARGET inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#include "backend/experts/products-inl.h"
#undef HADAL_TARGET

constexpr Products kProducts = {"AVX2", Multiply, nullptr, Checksum, &blocks::kAvx2Products};

}  // namespace avx2

namespace avx512 {

#define HADAL_TARGET [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni")]]
HADAL_VECTOR_TYPES(64);

HADAL_TARGET inline Words LookUp(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
// The table repeats, so the bits above a code do not matter.
HADAL_TARGET inline Words DecodeE2m1(Words w, const E2m1Fields& fields) {
  const auto low = Words(
      _mm512_multishift_epi64_epi8(_mm512_set1_epi64(E2m1Fields::Starts(fields.low)), __m512i(w)));
  const auto high = Words(
      _mm512_multishift_epi64_epi8(_mm512_set1_epi64(E2m1Fields::Starts(fields.high)), __m512i(w)));
  constexpr int kFirstElseSecond = 0xe4;  // Where the third has a 1.
  const __m512i codes = _mm512_ternarylogic_epi32(
      __m512i(low), __m512i(high), _mm512_set1_epi32(fields.Masks()), kFirstElseSecond);
  const __m128i table = _mm_loadu_si128(reinterpret_cast<const __m128i*>(kE2m1Table));
  return Words(_mm512_permutexvar_epi8(codes, _mm512_broadcast_i32x4(table)));
}
HADAL_TARGET inline Words Permute(Words values, Words indices) {
  return Words(_mm512_permutexvar_epi32(__m512i(indices), __m512i(values)));
}
HADAL_TARGET inline Ints AddDots(Ints sums, Words w0, Words x0, Words w1, Words x1) {
  const __m512i half = _mm512_dpbusd_epi32(__m512i(sums), __m512i(w0), __m512i(x0));
  return Ints(_mm512_dpbusd_epi32(half, __m512i(w1), __m512i(x1)));
}
HADAL_TARGET inline void WidenHalves(Words halves, Floats* out) {
  out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves)));
  out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1));
}
HADAL_TARGET inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#include "backend/experts/products-inl.h"
#undef HADAL_TARGET

#define HADAL_TARGET \
  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,amx-tile,amx-bf16")]]
using Halves [[gnu::vector_size(kBytes)]] = uint16_t;

HADAL_TARGET inline Halves PermuteShorts(Halves values, Halves indices) {
  return Halves(_mm512_permutexvar_epi16(__m512i(indices), __m512i(values)));
}

// Tiles 0 and 1 hold sums, so that one product need not wait for the last. GCC's intrinsics do not
// declare the memory that they use, hence the barriers.
class MatrixUnit {
 public:
  HADAL_TARGET MatrixUnit() {
    struct alignas(64) Config {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    _tile_loadconfig(&kConfig);  // Also zeroes the tiles.
  }
  HADAL_TARGET ~MatrixUnit() { _tile_release(); }

  HADAL_TARGET void Add(const Words (&weights)[kTilesPerUnit][kStripRows], const TileUnit& input) {
    asm volatile("" : : "r"(weights) : "memory");
    for (int tile = 0; tile < kTilesPerUnit; tile += 2) {
      _tile_loadd(2, weights[tile], kBytes);
      _tile_loadd(3, input.pairs[tile], kBytes);
      _tile_dpbf16ps(0, 2, 3);
      _tile_loadd(4, weights[tile + 1], kBytes);
      _tile_loadd(5, input.pairs[tile + 1], kBytes);
      _tile_dpbf16ps(1, 4, 5);
    }
    asm volatile("" : : : "memory");
  }

  HADAL_TARGET void Store(Floats* sums) const {
    Floats others[kStripRows];
    _tile_stored(0, sums, kBytes);
    _tile_stored(1, others, kBytes);
    asm volatile("" : : "r"(sums), "r"(others) : "memory");
    for (int row = 0; row < kStripRows; ++row) sums[row] += others[row];
  }
};

#include "backend/experts/tile_products-inl.h"
#undef HADAL_TARGET

constexpr Products kProducts = {"AVX-512 VNNI", Multiply, nullptr, Checksum,
                                &blocks::kAvx512Products};
constexpr Products kWithAmx = {"AVX-512 VNNI and AMX", Multiply, MultiplyTiles, Checksum,
                               &blocks::kAvx512Products};

// Linux gives a process the tile registers only if it asks.
bool CanUseAmx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return __builtin_cpu_supports("amx-bf16") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace avx512

#endif

void RoundGroup(const float* values, int group, Int8Unit& unit) {
  constexpr float kSmallest = 0x1p-50F;  // Below it the scale would be subnormal.
  constexpr float kRounder = 0x1.8p23F;  // Added to a float, leaves an integer in its low bits.
  int32_t largest_bits = 0;              // In this order NaN is the largest.
  for (int i = 0; i < kInputGroup; ++i) {
    largest_bits = std::max(largest_bits, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  }
  const float largest = std::max(std::bit_cast<float>(largest_bits), kSmallest);
  const float inverse = 127 / largest;
  std::array<int8_t, kInputGroup> rounded;
  int sum = 0;
  for (int i = 0; i < kInputGroup; ++i) {
    rounded[i] = static_cast<int8_t>(std::bit_cast<int32_t>(values[i] * inverse + kRounder));
    sum += rounded[i];
  }
  for (int i = 0; i < kInputGroup; ++i) {
    unit.values[i / 4][group][i % 4] = rounded[Int8Unit::kColumns[i / 4][i % 4]];
  }
  unit.offsets[group] = -Int8Unit::kWeightOffset * sum;
  unit.scales[group] = largest * (Int8Unit::kScaleFactor / 127);
}

}  // namespace

void PrepareInput(Element element, const float* values, int first, int count, std::byte* input) {
  const int unit_cols = UnitCols(element);
  for (int col = first; col < first + count; col += kInputGroup, values += kInputGroup) {
    if (element == Element::kE2m1) {
      const int group = col / kInputGroup;
      RoundGroup(values, group % Int8Unit::kGroups,
                 reinterpret_cast<Int8Unit*>(input)[group / Int8Unit::kGroups]);
    } else if (SplitsEvenAndOdd(element)) {
      float* even = reinterpret_cast<float*>(input) + col - col % unit_cols / 2;
      for (int i = 0; i < kInputGroup; ++i) even[i % 2 * (unit_cols / 2) + i / 2] = values[i];
    } else {
      std::copy_n(values, kInputGroup, reinterpret_cast<float*>(input) + col);
    }
  }
}

void PrepareTileInput(const uint16_t* values, int first, int count, int token, TileUnit* input) {
  for (int group = first / kInputGroup; group < (first + count) / kInputGroup; ++group) {
    for (auto& tile : input[group / Int8Unit::kGroups].pairs) {
      std::memcpy(&tile[group % Int8Unit::kGroups][token], values, sizeof(uint32_t));
      values += 2;
    }
  }
}

std::vector<const Products*> SupportedProducts() {
  std::vector<const Products*> supported;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    supported.push_back(avx512::CanUseAmx() ? &avx512::kWithAmx : &avx512::kProducts);
  }
  // Every processor with both also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    supported.push_back(&avx2::kProducts);
  }
#endif
  supported.push_back(&portable::kProducts);
  return supported;
}

}  // namespace hadal::experts
