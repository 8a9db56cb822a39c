#include "checkpoint/direct_reader.h"

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "base/testing/temp_folder.h"

namespace hadal {
namespace {

class DirectReading : public testing::Test {
 protected:
  static constexpr int64_t kFileBytes = (5 << 20) + 77;

  DirectReading() {
    std::mt19937 random(1);
    while (std::ssize(bytes_) < kFileBytes) bytes_ += static_cast<char>(random());
    WriteFile(path_, bytes_);
  }

  // Whether each piece of this size was read. Those that were must equal the file.
  std::vector<bool> Read(const DirectFile& file, const std::vector<int64_t>& offsets,
                         int64_t size) {
    std::vector<Extent> extents;
    extents.reserve(offsets.size());
    for (const int64_t offset : offsets) extents.emplace_back(file, offset, size);
    reader_.Read(extents);
    std::vector<bool> read;
    for (size_t i = 0; i < extents.size(); ++i) {
      read.push_back(!extents[i].failed());
      if (!read.back()) continue;
      const std::string_view found(reinterpret_cast<const char*>(extents[i].data()), size);
      EXPECT_TRUE(found == std::string_view(bytes_).substr(offsets[i], size)) << offsets[i];
    }
    return read;
  }

  TempFolder folder_;
  std::filesystem::path path_ = folder_.path() / "data";
  std::string bytes_;
  DirectReader reader_{16};
};

TEST_F(DirectReading, GivesPiecesOfAnySizeInAnyOrder) {
  std::mt19937 random(2);
  for (const DirectFile::Cache cache : {DirectFile::Cache::kBypass, DirectFile::Cache::kUse}) {
    const DirectFile file(path_, cache);
    for (const int64_t size : {0, 1, 264, 4096, 70'000, 1'100'000}) {
      for (const int64_t spread : {3'000, 100'000, 4'000'000}) {
        std::vector<int64_t> offsets(16);
        for (int64_t& offset : offsets) offset = static_cast<int64_t>(random() % spread);
        EXPECT_EQ(Read(file, offsets, size), std::vector(16, true));
      }
    }
  }
}

TEST_F(DirectReading, JoinsOnlyPiecesThatLieClose) {
  const DirectFile file(path_);
  if (!file.bypasses_cache()) GTEST_SKIP() << "this file system has no direct reads";
  Read(file, {5, 13, 4090, 20'000, 100'000, 101'000, 3'000'000, 50}, 8);
  EXPECT_EQ(reader_.num_reads(), 4);
}

TEST_F(DirectReading, APiecePastTheEndFailsAlone) {
  EXPECT_EQ(Read(DirectFile(path_),
                 {kFileBytes - 5000, kFileBytes - 8, kFileBytes - 7, kFileBytes + 9000}, 8),
            std::vector({true, true, false, false}));
}

}  // namespace
}  // namespace hadal
