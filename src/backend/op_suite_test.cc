// Makes a test FAMILY.BEHAVIOUR/SUBJECT of each check in suite/, for each back end.
#include <gtest/gtest.h>

#include <cmath>
#include <optional>
#include <utility>

#include "backend/suite/suite.h"
#include "base/error.h"

namespace hadal::suite {
namespace {

class OpTest : public testing::Test {
 public:
  OpTest(OpCheck check, const BackendOptions& subject) : check_(check), subject_(subject) {}

 private:
  void TestBody() override {
    std::optional<Checker> checker;
    try {
      checker.emplace(subject_);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnavailable) throw;
      GTEST_SKIP() << error.what();
    }
    check_.run(*checker);
    EXPECT_EQ(checker->num_failures(), 0);
    const double share = checker->largest_share_of_tolerance();
    if (share > 0) fmt::print("largest error: {:.2f} of its limit\n", share);
  }

  OpCheck check_;
  BackendOptions subject_;
};

bool RegisterOpTests() {
  const std::pair<const char*, BackendOptions> subjects[] = {
      {"cpu", {.device = Device::kCpu, .num_threads = 3}},
      {"cuda", {.device = Device::kCuda}},
      {"cuda_portable", {.device = Device::kCuda, .kernels = KernelSet::kPortable}},
      {"cuda_fp8", {.device = Device::kCuda, .kernels = KernelSet::kFp8}},
      {"cuda_sm120", {.device = Device::kCuda, .kernels = KernelSet::kSm120}},
      {"hip", {.device = Device::kHip}}};
  for (const OpCheck& check : AllOpChecks()) {
    for (const auto& [name, options] : subjects) {
      testing::RegisterTest(check.family, fmt::format("{}/{}", check.behaviour, name).c_str(),
                            nullptr, nullptr, __FILE__, __LINE__,
                            [check, subject = options] { return new OpTest(check, subject); });
    }
  }
  return true;
}

[[maybe_unused]] const bool kRegistered = RegisterOpTests();

TEST(OpSuite, NamesTheRowsAndColumnsOfAFault) {
  const Values expected = {1, 1000, std::vector<float>(1000, 1)};
  Values actual = {4, 1000, std::vector<float>(4000, 1.001F)};
  EXPECT_EQ(CompareValues(actual, expected, kBf16Error).problem, "");
  EXPECT_NE(CompareValues(actual, expected, kF32Error).problem, "");
  actual.data[1007] = 1.1F;
  actual.data[2008] = std::nanf("");
  const std::string problem = CompareValues(actual, expected, kBf16Error).problem;
  EXPECT_NE(problem.find("1 not finite; bad rows 2 of 4 [ 1-2 ]; bad columns 2 of 1000 [ 7-8 ]"),
            std::string::npos)
      << problem;
}

TEST(OpSuite, ExcusesOnlyNearTiesInASelection) {
  const std::vector<std::vector<float>> scores = {{1, 3, 1.001F, 0.9F}};
  EXPECT_EQ(CompareSelection({1, 2, {0, 1}}, scores, {kBf16Error}).problem, "");
  EXPECT_NE(CompareSelection({1, 2, {1, 3}}, scores, {kBf16Error}).problem, "");
  EXPECT_NE(CompareSelection({1, 2, {2, 1}}, scores, {kBf16Error}).problem, "");
}

TEST(OpSuite, CountsACaseWhoseSubjectDiffers) {
  Checker checker({.device = Device::kCpu, .num_threads = 1});
  testing::internal::CaptureStdout();
  checker.Check("a fault on purpose", [](Rig& rig) {
    rig.Expect("out", rig.Input({1, 1, {rig.is_reference() ? 1.0F : 2.0F}}), kBf16Error);
  });
  EXPECT_TRUE(testing::internal::GetCapturedStdout().starts_with("WRONG: a fault on purpose"));
  EXPECT_EQ(checker.num_failures(), 1);
}

}  // namespace
}  // namespace hadal::suite
