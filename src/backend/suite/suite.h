// The checks that hold a back end to the reference, op by op. backend_test runs all of them on each
// back end that is present, and `hadal selftest` runs them on a user's machine.
#pragma once

#include <fmt/core.h>

#include <array>
#include <string_view>
#include <vector>

#include "backend/suite/checker.h"

namespace hadal::suite {

struct OpCheck {
  const char* family;
  const char* behaviour;
  void (*run)(Checker&);

  // These take most of the suite's time, and gigabytes of memory.
  bool has_real_shapes() const {
    return std::string_view(behaviour).find("RealShape") != std::string_view::npos;
  }
};

std::vector<OpCheck> AllOpChecks();

// Its parts, and what they share.
std::vector<OpCheck> RowChecks();
std::vector<OpCheck> LinearChecks();
std::vector<OpCheck> FeedForwardChecks();
std::vector<OpCheck> AttentionChecks();
std::vector<OpCheck> SharedEntryChecks();
std::vector<OpCheck> EngramChecks();
std::vector<OpCheck> VisionChecks();
std::vector<OpCheck> SamplingChecks();

inline constexpr std::array kWeightFormats = {
    WeightFormat::kBf16,         WeightFormat::kFp8Block, WeightFormat::kMxfp4,
    WeightFormat::kFp8Channel,   WeightFormat::kF16,      WeightFormat::kF32,
    WeightFormat::kFp8SmallBlock};
inline constexpr std::array kAwkwardTokens = {0, 1, 2, 4, 7, 9, 17, 32, 33, 65, 130, 301};
// Counts of distinct rows are primes, so that no tile size hides a misplaced row.
inline constexpr int kDistinctRows = 37;

}  // namespace hadal::suite
