// For tests of refusals.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string_view>

#include "base/error.h"

namespace hadal {

// EXPECT_TRUE(FailsWith("is truncated", [&] { Open(path); }));
inline testing::AssertionResult FailsWith(std::string_view part,
                                          const std::function<void()>& action,
                                          std::optional<ErrorCode> code = std::nullopt) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(part) == std::string_view::npos) {
      return testing::AssertionFailure() << "'" << part << "' is not in: " << error.what();
    }
    if (code && error.code() != *code) {
      return testing::AssertionFailure() << "another code came with: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown; expected '" << part << "'";
}

}  // namespace hadal
