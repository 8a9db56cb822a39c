// The CPU's experts against plain arithmetic on the same bytes. That the GPU packs those bytes is
// checked by the op suite.
#include "backend/experts/cpu_experts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/suite/compare.h"
#include "backend/suite/random.h"
#include "base/numeric.h"

namespace hadal::experts {
namespace {

using suite::Random;
using suite::Values;

constexpr int kExperts = 3;
constexpr int kTokens = 5;
constexpr int kRows = 24;
constexpr std::array<Tile, 3> kTiles = {{{2, 0, 19}, {0, 20, 3}, {1, 23, 1}}};  // Not row 19.
constexpr uint16_t kUntouched = 0x1234;

WeightFormat FormatOf(Element element, bool row_scales) {
  using enum WeightFormat;
  const std::array formats = {kBf16, kF16, kF32, row_scales ? kFp8Channel : kFp8Block, kMxfp4};
  return formats.at(static_cast<int>(element));
}

// Random weights of about 1 / sqrt(cols), packed as packed_layout.h says. Padding is random too.
class TestMatrix {
 public:
  TestMatrix(Element element, bool row_scales, int rows, int cols, Random& random) {
    const MatrixShape shape = {FormatOf(element, row_scales), kExperts, rows, cols};
    bytes_.resize(PackedBytes(shape));
    packed_ = Packed({shape, bytes_.data()});
    const auto scale = [&] { return 0.02F + 0.01F * random.Below(8); };
    for (int group = 0; group < kExperts; ++group) {
      if (row_scales)
        std::generate_n(packed_.RowScales(group), packed_.strips() * kStripRows, scale);
      for (int strip = 0; strip < packed_.strips(); ++strip) {
        if (element == Element::kE4m3 && strip % kStripsPerScale == 0) {
          std::generate_n(packed_.BlockScales(group, strip), packed_.units_per_strip, scale);
        }
        for (int row = 0; row < kStripRows; ++row) {
          for (int col = 0; col < packed_.units_per_strip * UnitCols(element); ++col) {
            values_.push_back(Store(group, strip, row, col, random));
          }
        }
      }
    }
  }

  const PackedMatrix& packed() const { return packed_; }

  std::vector<float> Times(int group, const std::vector<float>& x) const {
    const int stride = packed_.units_per_strip * UnitCols(packed_.element);
    std::vector<float> y(packed_.rows);
    for (int row = 0; row < packed_.rows; ++row) {
      const float* weights = &values_[(group * packed_.strips() * kStripRows + row) * stride];
      for (int col = 0; col < packed_.cols; ++col) y[row] += weights[col] * x[col];
    }
    return y;
  }

 private:
  float Store(int group, int strip, int row, int col, Random& random) {
    const Element element = packed_.element;
    const int unit_cols = UnitCols(element);
    std::byte* unit = packed_.Units(group, strip) + col / unit_cols * UnitBytes(element);
    const int stored = StoredRow(row);
    if (element == Element::kE2m1) return StoreE2m1(unit, stored, col % unit_cols, random);
    const int size = kRowBytes / unit_cols;
    const int byte = col % unit_cols * size;
    const auto put = [&](uint32_t bits) {
      std::memcpy(unit + stored * kRowBytes + (byte ^ (stored % 8 * 16)), &bits, size);
    };
    const float value = random.Normal() / 16;
    if (element == Element::kE4m3) {
      // Some are subnormal.
      const uint8_t code = FloatToE4m3(value * (col % 3 == 0 ? 0.25F : 32));
      put(code);
      const float row_scale =
          packed_.row_scales ? packed_.RowScales(group)[strip * kStripRows + row] : 1;
      return E4m3ToFloat(code) * packed_.BlockScales(group, strip)[col / unit_cols] * row_scale;
    }
    if (element == Element::kF16) {
      put(FloatToF16(value));
      return F16ToFloat(FloatToF16(value));
    }
    const float rest = element == Element::kSplitF32 ? random.Normal() / 256 : 0;
    put(FloatToBf16(value) | uint32_t{FloatToBf16(rest)} << 16);
    return value + rest;
  }

  static float StoreE2m1(std::byte* unit, int row, int col, Random& random) {
    std::byte& scale = unit[kE2m1ScalesOffset + row * 4 + col / 32];
    if (col % 32 == 0) scale = std::byte(120 + random.Below(3) + kE2m1ScaleShift);
    const int code = random.Below(16);
    const int sign = code >> 3;
    const int magnitude = code & 7;
    const int place = col % 8 / 2;
    const int bits = place < 3 ? (sign << 15 | magnitude << 6) >> (3 * place)
                               : sign << 14 | (magnitude & 4) << 11 | (magnitude & 3) << 10;
    std::byte* half = unit + row * kE2m1RowBytes + col / 8 * 4 + col % 2 * 2;
    half[0] |= std::byte(bits);
    half[1] |= std::byte(bits >> 8);
    return E2m1ToFloat(code) * E8m0ToFloat(static_cast<int>(scale) - kE2m1ScaleShift);
  }

  PackedMatrix packed_;
  std::vector<std::byte> bytes_;
  std::vector<float> values_;
};

// Its sizes end inside strips and units.
class TestLayer {
 public:
  static constexpr int kWidth = 136;
  static constexpr float kLimit = 1.5F;

  TestLayer(Element element, bool row_scales, int d)
      : d_(d),
        gate_(element, row_scales, kWidth, d, random_),
        up_(element, row_scales, kWidth, d, random_),
        down_(element, row_scales, d, kWidth, random_),
        row_tokens_(random_.Integers(kRows, kTokens)) {
    for (int i = 0; i < kTokens * d; ++i) x_.push_back(FloatToBf16(random_.Normal()));
    for (const Tile& tile : kTiles) {
      for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
        expected_[row] = Ffn(tile.place, row_tokens_[row]);
      }
    }
  }

  PackedFfn ffn() const { return {gate_.packed(), up_.packed(), down_.packed()}; }
  const std::vector<uint16_t>& x() const { return x_; }
  const std::vector<int32_t>& row_tokens() const { return row_tokens_; }

  // Rows from `first_row` on must be right, and the others untouched.
  void Expect(const uint16_t* out, int first_row) const {
    Values actual = {0, d_};
    Values expected = {0, d_};
    for (int row = 0; row < kRows; ++row, out += d_) {
      if (row < first_row || expected_[row].empty()) {
        EXPECT_EQ(std::count(out, out + d_, kUntouched), d_) << "row " << row;
        continue;
      }
      std::transform(out, out + d_, std::back_inserter(actual.data), Bf16ToFloat);
      std::ranges::copy(expected_[row], std::back_inserter(expected.data));
      actual.rows = ++expected.rows;
    }
    // The input's error counts 1.7 times and the hidden values' once. Only the output is BF16.
    const bool int8 = gate_.packed().element == Element::kE2m1;
    EXPECT_EQ(
        CompareValues(actual, expected, int8 ? 2 * suite::kInt8Error : suite::kBf16Error).problem,
        "");
  }

 private:
  std::vector<float> Ffn(int expert, int token) const {
    std::vector<float> x(d_);
    std::transform(&x_[token * d_], &x_[token * d_] + d_, x.begin(), Bf16ToFloat);
    std::vector<float> hidden = up_.Times(expert, x);
    const std::vector<float> gates = gate_.Times(expert, x);
    for (int i = 0; i < kWidth; ++i) {
      const float gate = std::min(gates[i], kLimit);
      hidden[i] = gate / (1 + std::exp(-gate)) * std::clamp(hidden[i], -kLimit, kLimit);
    }
    return down_.Times(expert, hidden);
  }

  Random random_{1};
  int d_;
  TestMatrix gate_, up_, down_;
  std::vector<int32_t> row_tokens_;
  std::vector<uint16_t> x_;
  std::array<std::vector<float>, kRows> expected_;
};

TEST(CpuExperts, MatchPlainArithmeticInEveryFormatAndInstructionSet) {
  using enum Element;
  for (const auto& [element, row_scales] : {std::pair{kE2m1, false},
                                            {kE4m3, false},
                                            {kE4m3, true},
                                            {kBf16, false},
                                            {kF16, false},
                                            {kSplitF32, false}}) {
    const int d = element == kE2m1 ? 1064 : 200;  // The first is prepared in two tasks.
    const TestLayer layer(element, row_scales, d);
    const PackedFfn ffn = layer.ffn();
    for (const Products* products : SupportedProducts()) {
      CpuExperts cpu({&ffn, 1}, kTokens, kRows, 2, *products);
      for (const int matrix_unit_rows : {kNoMatrixUnit, 4, 1}) {
        if (matrix_unit_rows != kNoMatrixUnit && !cpu.TakesMatrixUnit(ffn)) continue;
        SCOPED_TRACE(testing::Message()
                     << products->instruction_set << ", element " << static_cast<int>(element)
                     << ", matrix unit from " << matrix_unit_rows);
        std::vector<uint16_t> out(kRows * d, kUntouched);
        cpu.Run({&ffn, TestLayer::kLimit, kTiles, layer.row_tokens().data(), kTokens,
                 layer.x().data(), out.data(), matrix_unit_rows});
        layer.Expect(out.data(), 0);
      }
    }
  }
}

TEST(CpuExperts, AddUpFromPartsOfTheirChannels) {
  constexpr int kD = 200;
  for (const Element element : {Element::kE2m1, Element::kE4m3, Element::kBf16}) {
    const TestLayer layer(element, false, kD);
    const PackedFfn ffn = layer.ffn();
    CpuExperts cpu({&ffn, 1}, kTokens, kRows, 2, *SupportedProducts().front());
    std::vector<uint16_t> sum;
    for (const PackedFfn& part :
         {ffn.Channels(0, 128), ffn.Channels(128, TestLayer::kWidth - 128)}) {
      std::vector<uint16_t> out(kRows * kD, sum.empty() ? kUntouched : 0);
      cpu.Run({&part, TestLayer::kLimit, kTiles, layer.row_tokens().data(), kTokens,
               layer.x().data(), out.data()});
      for (size_t i = 0; i < sum.size(); ++i) {
        out[i] = FloatToBf16(Bf16ToFloat(sum[i]) + Bf16ToFloat(out[i]));
      }
      sum = out;
    }
    layer.Expect(sum.data(), 0);
  }
}

TEST(TakesLink, GivesTheLinkTheFullestTilesUntilTheLaterSideEndsSoonest) {
  constexpr int kCapacity = 8;
  Random random(2);
  for (int trial = 0; trial < 200; ++trial) {
    const TileCosts costs = {1.0F + random.Below(40), 1.0F + random.Below(20),
                             1.0F * random.Below(4)};
    const std::vector<int32_t> rows = random.Integers(1 + random.Below(20), kCapacity + 1);
    const int count = static_cast<int>(rows.size());
    std::vector<int32_t> ranked, by_cpu;
    for (int i = 0; i < count; ++i) {
      if (rows[i] > 0)
        (TakesLink(rows.data(), count, i, costs) ? ranked : by_cpu).push_back(rows[i]);
    }
    const int num_link = static_cast<int>(ranked.size());
    std::ranges::sort(ranked, std::greater());
    std::ranges::sort(by_cpu, std::greater());
    ranked.insert(ranked.end(), by_cpu.begin(), by_cpu.end());
    ASSERT_TRUE(std::ranges::is_sorted(ranked, std::greater()));
    const auto seconds = [&](int link) {
      const int rows_left = std::accumulate(ranked.begin() + link, ranked.end(), 0);
      return std::max(link * costs.link, costs.Cpu(std::ssize(ranked) - link, rows_left));
    };
    for (int link = 0; link <= std::ssize(ranked); ++link) {
      ASSERT_LE(seconds(num_link), seconds(link));
    }
  }
}

}  // namespace
}  // namespace hadal::experts
