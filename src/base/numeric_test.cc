#include "base/numeric.h"

#include <gtest/gtest.h>

#include <cmath>

namespace hadal {
namespace {

TEST(NumericTest, DecodesThePublishedValues) {
  EXPECT_EQ(E4m3ToFloat(0x7e), 448.0F);
  EXPECT_EQ(E4m3ToFloat(0x81), -0x1p-9F);
  EXPECT_TRUE(std::isnan(E4m3ToFloat(0xff)));
  EXPECT_EQ(E2m1ToFloat(1), 0.5F);
  EXPECT_EQ(E2m1ToFloat(13), -3.0F);
  EXPECT_EQ(E8m0ToFloat(0), 0x1p-127F);
  EXPECT_EQ(E8m0ToFloat(128), 2.0F);
  EXPECT_EQ(F16ToFloat(0x3c00), 1.0F);
  EXPECT_EQ(F16ToFloat(1), 0x1p-24F);
}

TEST(NumericTest, EveryFiniteCodeSurvivesARoundTrip) {
  for (int code = 0; code < 16; ++code) EXPECT_EQ(FloatToE2m1(E2m1ToFloat(code)), code);
  for (int code = 0; code < 0x7f; ++code) EXPECT_EQ(FloatToE4m3(E4m3ToFloat(code)), code);
  for (int code = 0; code < 0x7c00; ++code) ASSERT_EQ(FloatToF16(F16ToFloat(code)), code);
}

TEST(NumericTest, TiesGoToEvenAndLargeValuesSaturate) {
  EXPECT_EQ(E2m1ToFloat(FloatToE2m1(0.25F)), 0.0F);
  EXPECT_EQ(E2m1ToFloat(FloatToE2m1(0.75F)), 1.0F);
  EXPECT_EQ(E2m1ToFloat(FloatToE2m1(2.5F)), 2.0F);
  EXPECT_EQ(E2m1ToFloat(FloatToE2m1(3.5F)), 4.0F);
  EXPECT_EQ(E4m3ToFloat(FloatToE4m3(-1000.0F)), -448.0F);
  EXPECT_EQ(Bf16ToFloat(FloatToBf16(1.0F + 0x1p-8F)), 1.0F);
  EXPECT_EQ(CeilToE8m0(1.0F), 127);
  EXPECT_EQ(CeilToE8m0(1.0001F), 128);
}

}  // namespace
}  // namespace hadal
