// The op suite runs the fastest products. These tests reach the other instruction sets too.
#include "backend/blocks/products.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels.h"
#include "backend/suite/compare.h"
#include "backend/suite/random.h"
#include "checkpoint/blocks/values.h"

namespace hadal::blocks {
namespace {

std::vector<std::byte> PackedStrips(const StoredMatrix& stored) {
  const int strip_bytes = CeilDiv(stored.cols, kUnitCols) * LayoutOf(stored.format).bytes;
  std::vector<std::byte> units(2 * strip_bytes, std::byte{0xff});
  for (const int strip : {0, 1}) PackStrip(stored, strip * kUnitRows, &units[strip * strip_bytes]);
  return units;
}

// Of inputs that 8 bits hold exactly, so that only the sums are rounded.
void ExpectExactProducts(const StoredMatrix& stored, const suite::Values& x) {
  suite::Values expected = {x.rows, kProductRows, std::vector<float>(x.rows * kProductRows)};
  std::vector<float> weights(stored.cols);
  for (int row = 0; row < stored.rows; ++row) {
    stored.DecodeRow(row, weights.data());
    for (int token = 0; token < x.rows; ++token) {
      double sum = 0;
      for (int col = 0; col < x.cols; ++col)
        sum += double{weights[col]} * x.data[token * x.cols + col];
      expected.data[token * kProductRows + row] = static_cast<float>(sum);
    }
  }
  const std::vector<std::byte> units = PackedStrips(stored);
  for (const cpu::Kernels* kernels : cpu::SupportedKernels()) {
    std::vector<Input> inputs(x.data.size() / kSubBlockCols);
    kernels->block_products->round(x.data.data(), inputs.size(), inputs.data());
    std::vector<const Input*> rows(x.rows);
    for (int token = 0; token < x.rows; ++token)
      rows[token] = &inputs[token * x.cols / kSubBlockCols];
    suite::Values actual = {x.rows, kProductRows, std::vector(expected.data.size(), NAN)};
    kernels->block_products->multiply({.format = stored.format,
                                       .cols = static_cast<int>(stored.cols),
                                       .units = units.data(),
                                       .strip_bytes = std::ssize(units) / 2,
                                       .inputs = rows.data(),
                                       .num_tokens = static_cast<int>(x.rows),
                                       .sums = actual.data.data()});
    EXPECT_EQ(CompareValues(actual, expected, suite::kF32Error).problem, "")
        << TraitsOf(stored.format).name << " with " << kernels->instruction_set;
  }
}

TEST(BlockUnits, HoldTheStoredValuesInAtMostFivePercentMore) {
  for (const WeightFormat format : kFormats) {
    const int cols = RoundUp(160, TraitsOf(format).col_multiple);
    const RandomBlocks random(format, 21, cols, 1, 1, 4);
    const std::vector<std::byte> units = PackedStrips(random.matrix());
    std::vector<float> stored(cols), packed(cols);
    for (int row = 0; row < 21; ++row) {
      random.matrix().DecodeRow(row, stored.data());
      DecodeStripRow(format, &units[row / kUnitRows * units.size() / 2], row % kUnitRows, cols,
                     packed.data());
      ASSERT_EQ(packed, stored) << TraitsOf(format).name << ", row " << row;
    }
    const RandomBlocks whole(format, kProductRows, 256, 1, 1);
    EXPECT_LE(PackedStrips(whole.matrix()).size(),
              1.05 * (whole.matrix().ValueExtent() + whole.matrix().ScaleExtent()));
  }
}

TEST(BlockProducts, MatchPlainArithmeticInEveryFormat) {
  suite::Random random(1);
  for (const WeightFormat format : kFormats) {
    const int cols = RoundUp(1184, TraitsOf(format).col_multiple);
    for (const int tokens : {1, 3}) {
      suite::Values x = {tokens, cols};
      for (int i = 0; i < x.rows * cols; ++i) {
        x.data.push_back(std::ldexp(i % 32 == 5 ? 127 : random.Below(255) - 127, i / 32 % 3));
      }
      ExpectExactProducts(RandomBlocks(format, 29, cols, 2, 1, 2).matrix(), x);
    }
  }
}

TEST(BlockProducts, HoldTheLargestCodesTimesTheLargestInputs) {
  for (const WeightFormat format : kFormats) {
    const RandomBlocks random(format, kProductRows, 256, 3, 1);
    StoredMatrix stored = random.matrix();
    suite::Values x = {2, 256, std::vector<float>(512, 127)};
    std::fill_n(x.data.begin(), 256, -127);
    // Each row repeats one byte around its head. Some give every column the largest code.
    std::vector<std::byte> bytes(stored.values, stored.values + stored.ValueExtent());
    const BlockType type = TypeOf(format);
    for (int at = 0; at < std::ssize(bytes); ++at) {
      constexpr std::array<uint8_t, 6> kPatterns = {0xff, 0x77, 0x7f, 0x80, 0xf7, 0};
      const int from_head = at % type.block_bytes - type.head_offset;
      if (from_head >= 0 && from_head < (format == WeightFormat::kIq1M ? 8 : type.head_bytes()))
        continue;
      bytes[at] = std::byte{kPatterns[at / stored.row_stride_bytes % kPatterns.size()]};
    }
    stored.values = bytes.data();
    ExpectExactProducts(stored, x);
  }
}

}  // namespace
}  // namespace hadal::blocks
