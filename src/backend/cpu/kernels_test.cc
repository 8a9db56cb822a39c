// The op suite runs the fastest kernels. These tests reach the other instruction sets too.
#include "backend/cpu/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backend/reference/dense.h"
#include "backend/suite/checker.h"
#include "backend/suite/compare.h"
#include "backend/suite/random.h"
#include "backend/suite/suite.h"

namespace hadal::cpu {
namespace {

using namespace suite;

using CpuKernels = testing::TestWithParam<const Kernels*>;
INSTANTIATE_TEST_SUITE_P(, CpuKernels, testing::ValuesIn(SupportedKernels()),
                         [](const auto& kernels) {
                           std::string name(kernels.param->instruction_set);
                           std::erase_if(name,
                                         [](char letter) { return std::isalnum(letter) == 0; });
                           return name;
                         });

Values RandomValues(int rows, int cols, float deviation = 1) {
  Random random(rows + cols);
  Values values = {rows, cols, std::vector<float>(rows * cols)};
  for (float& value : values.data) value = deviation * random.Normal();
  return values;
}

class TestPanel {
 public:
  TestPanel(const MatrixShape& shape, const StoredMatrix& stored)
      : memory_(HostMatrix({shape}).total_bytes()), matrix_({shape, memory_.data()}) {
    matrix_.LoadPanel(0, 0, stored, PanelOrder::kByColumn);
  }

  Values Multiply(const Kernels& kernels, const Values& x) const {
    const Panel panel = {matrix_.shape().format, matrix_.shape().cols, matrix_.Values(0, 0),
                         matrix_.Scales(0, 0)};
    std::vector<Int8Block> blocks(x.data.size() / kMxfp4GroupSize);
    kernels.quantize(x.data.data(), blocks.size(), blocks.data());
    std::vector<const float*> float_rows;
    std::vector<const Int8Block*> block_rows;
    for (int row = 0; row < x.rows; ++row) {
      float_rows.push_back(x[row].data());
      block_rows.push_back(&blocks[row * x.cols / kMxfp4GroupSize]);
    }
    Values tile = RandomValues(x.rows, kPanelRows);
    if (panel.format == WeightFormat::kMxfp4) {
      kernels.multiply_mxfp4(panel, block_rows.data(), x.rows, tile.data.data());
    } else {
      kernels.multiply_floats(panel, float_rows.data(), x.rows, tile.data.data());
    }
    return tile;
  }

 private:
  std::vector<std::byte> memory_;
  HostMatrix matrix_;
};

Values PlainProduct(const StoredMatrix& stored, const Values& x) {
  Values product = {x.rows, stored.rows, std::vector<float>(x.rows * stored.rows)};
  std::vector<float> weights(stored.cols);
  for (int i = 0; i < stored.rows; ++i) {
    stored.DecodeRow(i, weights.data());
    for (int row = 0; row < x.rows; ++row) {
      product.data[row * stored.rows + i] = reference::Dot(weights, x[row]);
    }
  }
  return product;
}

TEST_P(CpuKernels, MultiplyPanelsOfEveryFormat) {
  Random random(1);
  for (const WeightFormat format : kWeightFormats) {
    const MatrixShape shape = {format, 1, kPanelRows, 288};
    const RandomWeights weights(shape, 1, random);
    const TestPanel panel(shape, weights.Group(0));
    for (const int tokens : {1, 2, 3, 4, 5, 7, 9, 10, 11, 14, kTokenBlock}) {
      const Values x = RandomValues(tokens, shape.cols);
      EXPECT_EQ(CompareValues(panel.Multiply(*GetParam(), x), PlainProduct(weights.Group(0), x),
                              format == WeightFormat::kMxfp4 ? kInt8Error : kF32Error)
                    .problem,
                "")
          << Describe(shape) << ", " << tokens << " tokens";
    }
  }
}

TEST_P(CpuKernels, Mxfp4GivesATokenTheSameBitsInAnyBatch) {
  Random random(2);
  const MatrixShape shape = {WeightFormat::kMxfp4, 1, kPanelRows, 608};
  const RandomWeights weights(shape, 1, random);
  const TestPanel panel(shape, weights.Group(0));
  const Values x = RandomValues(kTokenBlock, shape.cols);
  const std::vector<float> whole = panel.Multiply(*GetParam(), x).data;
  for (int tokens = 1; tokens < 20; ++tokens) {
    const Values first = {tokens, x.cols, {x.data.begin(), x.data.begin() + tokens * x.cols}};
    EXPECT_EQ(panel.Multiply(*GetParam(), first).data,
              std::vector(whole.begin(), whole.begin() + tokens * kPanelRows))
        << tokens << " tokens";
  }
}

TEST_P(CpuKernels, IntegerSumsHoldTheLargestProducts) {
  const std::vector<std::byte> scales(kPanelRows, std::byte{127});
  for (const int pair : {0x77, 0xff}) {  // 6 and -6
    const std::vector<std::byte> values(kPanelRows * 16, static_cast<std::byte>(pair));
    const StoredMatrix stored = {WeightFormat::kMxfp4, kPanelRows,   32, values.data(), 16,
                                 scales.data(),        DType::kE8m0, 1};
    for (const float value : {127.0F, -127.0F, 0.0F}) {
      const Values x = {1, 32, std::vector<float>(32, value)};
      EXPECT_EQ(TestPanel({stored.format, 1, kPanelRows, 32}, stored).Multiply(*GetParam(), x).data,
                PlainProduct(stored, x).data);
    }
  }
}

TEST_P(CpuKernels, DecodeEveryFiniteByteExactly) {
  std::vector<std::byte> bytes(256);
  for (int i = 0; i < 256; ++i) bytes[i] = static_cast<std::byte>(i % 128 == 127 ? 0 : i);
  const std::array scales = {std::byte{120}, std::byte{129}};
  for (const WeightFormat format : {WeightFormat::kFp8Block, WeightFormat::kMxfp4}) {
    const int count = 2 * TraitsOf(format).scale_cols;
    std::vector<float> expected(count);
    std::vector<float> actual(count);
    for (int first = 0; first < 256; first += count * TraitsOf(format).value_bits / 8) {
      StoredMatrix{format, 1, count, &bytes[first], 0, scales.data(), DType::kE8m0}.DecodeRow(
          0, expected.data());
      GetParam()->decode({format, &bytes[first], count, count / 2, scales.data(), DType::kE8m0},
                         actual.data());
      EXPECT_EQ(actual, expected);
    }
  }
}

TEST_P(CpuKernels, SwiGluHoldsFarFromZero) {
  for (const float limit : {0.0F, 10.0F}) {
    Values gate = RandomValues(1, 64, 128);
    const Values up = RandomValues(2, 32, 16);
    Values expected = gate;
    const double most = limit > 0 ? limit : HUGE_VAL;
    for (int i = 0; i < 64; ++i) {
      const double g = std::min<double>(gate.data[i], most);
      expected.data[i] = g / (1 + std::exp(-g)) * std::clamp<double>(up.data[i], -most, most);
    }
    GetParam()->swiglu(gate.data.data(), up.data.data(), 64, limit);
    EXPECT_EQ(CompareValues(gate, expected, kF32Error).problem, "");
  }
}

TEST_P(CpuKernels, RunningSoftmaxEqualsTheWhole) {
  constexpr int kCols = 32;
  const Values logits = RandomValues(6, kCols, 32);
  Values scores = logits;
  std::vector<float> largest(kCols, reference::kMinusInfinity);
  std::vector<float> total(kCols);
  std::vector<float> correction(kCols);
  for (const int row : {0, 3}) {
    GetParam()->softmax_step(
        {&scores.data[row * kCols], 3, kCols, largest.data(), total.data(), correction.data()});
  }
  for (int col = 0; col < kCols; ++col) {
    std::array<float, 6> expected;
    for (int row = 0; row < 6; ++row) expected[row] = logits[row][col];
    reference::Softmax(expected);
    for (int row = 0; row < 6; ++row) {
      EXPECT_NEAR(scores[row][col] * (row < 3 ? correction[col] : 1) / total[col], expected[row],
                  kF32Error);
    }
  }
}

TEST_P(CpuKernels, SumPositiveDropsNegativeValues) {
  std::vector<float> x(2 * 32, -1);
  x[3] = 2;
  x[31] = 4;
  std::vector<float> weights(32, 0.5F);
  weights[31] = -3;
  std::array<float, 2> sums;
  GetParam()->sum_positive(x.data(), 2, 32, weights.data(), sums.data());
  EXPECT_EQ(sums, (std::array{-11.0F, 0.0F}));
}

}  // namespace
}  // namespace hadal::cpu
