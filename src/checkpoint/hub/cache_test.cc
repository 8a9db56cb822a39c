// Whatever an earlier run, another writer or the network did, a model's files are right or refused.
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <string>

#include "base/file.h"
#include "base/testing/errors.h"
#include "checkpoint/hub/partial_blob.h"
#include "checkpoint/testing/mock_hub.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

class HubCacheTest : public MockHubTest {
 protected:
  void LeavePartialShard(const std::string& contents) const {
    PartialBlob(BlobOf(kShard), 1 << 20).Append(contents);
  }

  std::string ShardWithHole() { return std::string(files[kShard]).replace(200, 50, 50, '\0'); }

  // As a download that checked nothing would have left it.
  fs::path LeaveBlob(const std::string& name, const std::string& contents) const {
    fs::path snapshot = Resolve();
    fs::remove_all(ModelCache() / ".hadal");
    WriteFile(BlobOf(name), contents);
    return snapshot;
  }

  void ExpectRightShard() {
    EXPECT_EQ(ReadTextFile(Resolve() / kShard), files[kShard]);
    EXPECT_TRUE(PartialFiles().empty());
  }
};

TEST_F(HubCacheTest, LeavesThePythonClientsPartialFileAlone) {
  const fs::path theirs = BlobOf(kShard) += ".incomplete";
  WriteFile(theirs, ShardWithHole().substr(0, 500));
  ExpectRightShard();
  EXPECT_EQ(storage.CountRequests("GET"), 1);
  EXPECT_EQ(fs::file_size(theirs), 500);
}

TEST_F(HubCacheTest, ResumesItsOwnPartialFileEvenWithoutRanges) {
  for (const bool ranges : {true, false}) {
    honours_ranges = ranges;
    fs::remove_all(ModelCache());
    LeavePartialShard(files[kShard].substr(0, 300));
    ExpectRightShard();
  }
  EXPECT_EQ(storage.CountRequests("Range: bytes=300-"), 2);
  EXPECT_EQ(storage.CountRequests("GET"), 2);
}

TEST_F(HubCacheTest, StartsOverAfterADamagedPartialFile) {
  for (const std::string& contents :
       {ShardWithHole().substr(0, 500), ShardWithHole(), files[kShard] + "more"}) {
    fs::remove_all(ModelCache());
    LeavePartialShard(contents);
    ExpectRightShard();
  }
}

TEST_F(HubCacheTest, GivesUpWithoutHeadwayAndKeepsWhatItHas) {
  Resolve(ModelFiles::kWithoutWeights);
  bytes_per_connection = 100;
  honours_ranges = false;
  EXPECT_TRUE(FailsWith(kShard, [&] { Resolve(); }));
  EXPECT_EQ(ReadTextFile(PartialFiles().at(0)), files[kShard].substr(0, 100));
  EXPECT_FALSE(fs::exists(Resolve(ModelFiles::kWithoutWeights) / kShard));
}

TEST_F(HubCacheTest, TakesAnotherMachinesPartialFileOnlyOnceItIsSilent) {
  const fs::path theirs = BlobOf(kShard) += ".hadal-otherhost-1.part";
  WriteFile(theirs, files[kShard].substr(0, 300));
  EXPECT_EQ(ReadTextFile(Resolve() / kShard), files[kShard]);
  EXPECT_EQ(fs::file_size(theirs), 300);
  EXPECT_EQ(storage.CountRequests("Range"), 0);

  fs::remove(BlobOf(kShard));
  fs::last_write_time(theirs, fs::last_write_time(theirs) - std::chrono::minutes(3));
  ExpectRightShard();
  EXPECT_EQ(storage.CountRequests("Range: bytes=300-"), 1);
}

TEST_F(HubCacheTest, TwoWritersThatNoLockKeepsApartBothGetRightFiles) {
  const TempFolder other_cache;
  Resolve(ModelFiles::kWithoutWeights);
  fs::create_directory_symlink(ModelCache(), other_cache.path() / ModelCache().filename());
  HubOptions other_options = options;
  other_options.cache_folder = other_cache.path();
  std::future<fs::path> other;
  // The second begins while the first is inside the shard, and then they take turns.
  in_transit = [&](std::string& /*contents*/) {
    if (other.valid()) return;
    other = std::async(std::launch::async,
                       [&] { return ResolveModel("owner/name", ModelFiles::kAll, other_options); });
    while (PartialFiles().size() < 2 &&
           other.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    }
    bytes_per_connection = 100;
  };
  EXPECT_EQ(ReadTextFile(Resolve() / kShard), files[kShard]);
  EXPECT_EQ(other.wait_for(std::chrono::minutes(1)), std::future_status::ready);
  EXPECT_EQ(ReadTextFile(other.get() / kShard), files[kShard]);
  EXPECT_EQ(storage.CountRequests("Range: bytes=1000-"), 2);
  ExpectRightShard();
}

TEST_F(HubCacheTest, FlippedByteIsFetchedAgainOrRefused) {
  int flips = 4;
  in_transit = [&](std::string& contents) {
    if (flips-- > 0) contents[700] ^= 1;
  };
  EXPECT_TRUE(FailsWith("model-1.safetensors: 3 downloads in a row did not match its hash",
                        [&] { Resolve(); }));
  EXPECT_FALSE(fs::exists(BlobOf(kShard)));
  EXPECT_TRUE(PartialFiles().empty());
  ExpectRightShard();
}

TEST_F(HubCacheTest, DamagedBlobIsFetchedAgain) {
  for (const std::string& contents :
       {ShardWithHole(), files[kShard] + files[kShard].substr(100), files[kShard].substr(0, 9)}) {
    LeaveBlob(kShard, contents);
    ExpectRightShard();
  }
  EXPECT_EQ(storage.CountRequests("GET"), 4);
}

TEST_F(HubCacheTest, DamagedBlobIsRefusedWithoutTheHub) {
  const fs::path snapshot = LeaveBlob(kShard, ShardWithHole());
  const char* message = "model-1.safetensors: is damaged";
  EXPECT_TRUE(FailsWith(message, [&] { ResolveModel(snapshot, ModelFiles::kAll, options); }));
  intercept = [](const auto&) { return ""; };
  EXPECT_TRUE(FailsWith(message, [&] { Resolve(); }));
  options.offline = true;
  EXPECT_TRUE(FailsWith("hadal download owner/name", [&] { Resolve(); }));
}

TEST_F(HubCacheTest, BlobIsHashedOnceUntilItChanges) {
  LeaveBlob(kShard, files[kShard]);
  Resolve();
  // Only a second reading could tell.
  const fs::file_time_type time = fs::last_write_time(BlobOf(kShard));
  WriteFile(BlobOf(kShard), ShardWithHole());
  fs::last_write_time(BlobOf(kShard), time);
  Resolve();
  EXPECT_EQ(storage.CountRequests("GET"), 1);
  fs::last_write_time(BlobOf(kShard), time + std::chrono::seconds(1));
  ExpectRightShard();
}

TEST_F(HubCacheTest, SnapshotOfPlainFilesIsCheckedToo) {
  const fs::path entry = Resolve() / kShard;
  fs::rename(BlobOf(kShard), entry);
  ExpectRightShard();
  EXPECT_EQ(storage.CountRequests("GET"), 1);
  WriteFile(entry, ShardWithHole());
  fs::remove_all(ModelCache() / ".hadal");
  ExpectRightShard();
}

TEST_F(HubCacheTest, EditedSmallFileIsKeptAside) {
  const fs::path snapshot = LeaveBlob("config.json", R"({"edited": 1})");
  EXPECT_EQ(ResolveModel(snapshot, ModelFiles::kAll, options), snapshot);
  EXPECT_EQ(ReadTextFile(Resolve() / "config.json"), "{}");
  EXPECT_EQ(ReadTextFile(ModelCache() / ".hadal/replaced/config.json"), R"({"edited": 1})");
}

}  // namespace
}  // namespace hadal
