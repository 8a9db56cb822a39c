// The fixture of the op suite, which holds each back end that is present to the reference. Tests
// are named FAMILY.BEHAVIOUR/SUBJECT, where the subject is cpu, cuda or cuda_portable.
#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/testing/rig.h"

namespace hadal {

inline constexpr std::array kWeightFormats = {WeightFormat::kBf16,  WeightFormat::kFp8Block,
                                              WeightFormat::kMxfp4, WeightFormat::kFp8Channel,
                                              WeightFormat::kF16,   WeightFormat::kF32};

class OpTest : public testing::TestWithParam<std::string> {
 public:
  static std::vector<std::string> Subjects();

 protected:
  void SetUp() override;
  void TearDown() override;

  // Runs a case on the reference and then on the subject.
  void Check(const std::string& description, const std::function<void(Rig&)>& run_case);

  // The subject's plain format, BF16, and these.
  std::vector<CacheFormat> CacheFormats(std::vector<CacheFormat> packed = {}) const;

 private:
  BackendOptions options_;
  std::unique_ptr<Backend> subject_;
  int num_failures_ = 0;
  double largest_share_ = 0;
};

std::string Describe(const MatrixShape& shape);
std::string Describe(CacheFormat format);

}  // namespace hadal

#define HADAL_OP_FAMILY(family)                                             \
  using family = OpTest; /* NOLINT(bugprone-macro-parentheses) */           \
  INSTANTIATE_TEST_SUITE_P(, family, testing::ValuesIn(OpTest::Subjects()), \
                           [](const auto& subject) { return subject.param; })
