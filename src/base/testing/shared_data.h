// Reference data that is not part of the repository.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>

namespace hadal {

inline const std::filesystem::path kSharedFolder = "../shared";

// Its tests are skipped without the data.
class SharedDataTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(kSharedFolder)) GTEST_SKIP() << "needs " << kSharedFolder;
  }
};

}  // namespace hadal
