// The products for any processor.
#include "backend/blocks/products-inl.h"
#include "checkpoint/blocks/values.h"

namespace hadal::blocks {
namespace {

// The compiler's own vectors, with OneLane's steps for what they lack.
struct PortableLanes {
  static constexpr int kLanes = 4;
  static constexpr int kVectorsAtOnce = 1;
  using Word [[gnu::vector_size(16)]] = uint32_t;
  using Ints [[gnu::vector_size(16)]] = int32_t;
  using Float [[gnu::vector_size(16)]] = float;

  static Float ToFloat(Word word) { return __builtin_convertvector(Ints(word), Float); }
  static Float FromBits(Word word) { return Float(word); }
  [[gnu::noinline]] static Float Half(Word w) {
    return Float{F16ToFloat(w[0]), F16ToFloat(w[1]), F16ToFloat(w[2]), F16ToFloat(w[3])};
  }

  template <int kBytes>
  static Word Load(const std::byte* address) {
    const auto* fields = reinterpret_cast<const Field<kBytes>*>(address);
    return Word{fields[0], fields[1], fields[2], fields[3]};
  }

  template <WeightFormat kFormat>
  [[gnu::noinline]] static void Translate(Word nibbles, Word& first, Word& second) {
    uint32_t codes[2][kLanes];
    for (int i = 0; i < kLanes; ++i)
      OneLane::Translate<kFormat>(nibbles[i], codes[0][i], codes[1][i]);
    first = LoadVector<Word>(codes[0]);
    second = LoadVector<Word>(codes[1]);
  }

  template <Book kBook>
  [[gnu::noinline]] static void LookUp(Word low, Word high, Word (&entries)[4]) {
    constexpr int kStart = BookStart(kBook);
    const uint32_t* book = kCodebooks.entries + kStart;
    for (int i = 0; i < 4; ++i) {
      const Word at = BookIndex(low, high, i);
      entries[i] = Word{book[at[0]], book[at[1]], book[at[2]], book[at[3]]};
    }
  }

  template <WeightFormat kFormat>
  static constexpr int kZero = TypeOf(kFormat).zero;

  template <WeightFormat>
  static Word Ready(Word codes) {
    return codes;
  }

  template <WeightFormat, int kWords>
  static Ints AddDots(Ints sums, const Word* codes, const int8_t* values) {
    return sums + Dots(codes, values, kWords);
  }

  // A code times a value fits 16 bits.
  [[gnu::noinline]] static Ints Dots(const Word* codes, const int8_t* values, int count) {
    using Shorts [[gnu::vector_size(16)]] = int16_t;
    Ints sums = {};
    for (int i = 0; i < count; ++i) {
      const auto x = Shorts(Word{} + LoadVector<uint32_t>(values + 4 * i));
      const auto even = Word(Shorts(codes[i] & 0x00ff00ffU) * (Shorts(Word(x) << 8) >> 8));
      const auto odd = Word(Shorts(codes[i] >> 8 & 0x00ff00ffU) * (x >> 8));
      sums += (Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) +
              (Ints(odd) >> 16);
    }
    return sums;
  }
};

}  // namespace

const Products kPortableProducts = {Multiply<PortableLanes>, Round<PortableLanes>};

}  // namespace hadal::blocks
