#include "backend/experts/profile.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "base/file.h"
#include "base/testing/temp_folder.h"

namespace hadal::experts {
namespace {

TEST(Profile, IsReadBackOnlyWholeAndForItsOwnModel) {
  const TempFolder folder;
  const std::filesystem::path path = folder.path() / "new folder/profile";
  const std::vector<float> chances = {0.5F, 0, 0.125F};
  EXPECT_FALSE(ReadProfile(path, 7, 3));
  WriteProfile(path, 7, chances);
  EXPECT_EQ(ReadProfile(path, 7, 3), chances);
  EXPECT_FALSE(ReadProfile(path, 8, 3));
  EXPECT_FALSE(ReadProfile(path, 7, 2));
  EXPECT_FALSE(ReadProfile(folder.path(), 7, 3));

  const std::string whole = File(path, File::Mode::kRead).Read(0, 1000);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 4;
    for (const std::string& damaged : {flipped, whole.substr(0, at), whole + whole.substr(at)}) {
      WriteFile(path, damaged);
      EXPECT_FALSE(ReadProfile(path, 7, 3)) << at;
    }
  }
}

TEST(Profile, AFolderThatCannotBeMadeIsNoError) {
  const TempFolder folder;
  WriteFile(folder.path() / "file", "");
  WriteProfile(folder.path() / "file/profile", 7, std::vector{0.5F});
  EXPECT_FALSE(ReadProfile(folder.path() / "file/profile", 7, 1));
}

}  // namespace
}  // namespace hadal::experts
