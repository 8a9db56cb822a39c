#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "cache/disk/folder_writer.h"
#include "cache/weights_digest.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kContentBytes = 100'000;
// Room for ten such records.
constexpr int64_t kFolderBytes = 1'150'000;

Record RecordOf(int number) { return {{static_cast<uint8_t>(number)}}; }

std::vector<std::byte> ContentsOf(int number) {
  return {kContentBytes, static_cast<std::byte>(number)};
}

bool WriteNumber(FolderWriter& writer, int number, FileTime used = FileTime::clock::now()) {
  const std::vector<std::byte> contents = ContentsOf(number);
  const FolderWriter::Item item = {RecordOf(number), contents, used};
  return writer.Write({&item, 1}) == 1;
}

// Each must be sound.
std::vector<int> NumbersIn(const fs::path& folder) {
  std::vector<int> numbers;
  for (int number = 0; number < 40; ++number) {
    if (!fs::exists(folder / RecordOf(number).FileName())) continue;
    std::vector<std::byte> contents(kContentBytes);
    ReadRecord(folder, RecordOf(number), contents);
    EXPECT_TRUE(contents == ContentsOf(number));
    numbers.push_back(number);
  }
  return numbers;
}

int64_t BytesOnDisk(const fs::path& folder) {
  int64_t bytes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    struct stat status{};
    if (stat(entry.path().c_str(), &status) == 0) bytes += status.st_blocks * 512;
  }
  return bytes;
}

TEST(FolderWriter, TwoOfThemDeleteWhatWasUsedLeastRecently) {
  const TempFolder root;
  FolderWriter first(root.path(), kFolderBytes), second(root.path(), kFolderBytes);
  const FileTime start = FileTime::clock::now() - std::chrono::hours(1);
  const auto at = [&](int second_number) { return start + std::chrono::seconds(second_number); };
  for (int number = 0; number < 15; ++number) {
    ASSERT_TRUE(WriteNumber(number % 2 == 0 ? first : second, number, at(number)));
    // By the second time, both have it among their candidates.
    if (number == 8 || number == 11) {
      SetModified(first.folder() / RecordOf(number == 8 ? 1 : 4).FileName(), at(number));
    }
    ASSERT_LE(BytesOnDisk(root.path()), kFolderBytes);
  }
  EXPECT_EQ(NumbersIn(first.folder()), (std::vector{1, 4, 7, 8, 9, 10, 11, 12, 13, 14}));
  EXPECT_FALSE(WriteNumber(first, 20, at(0)));

  FolderWriter(root.path(), kFolderBytes / 4).Tidy();
  EXPECT_EQ(NumbersIn(first.folder()), (std::vector{13, 14}));
}

TEST(FolderWriter, KeepsItsFilesPrivateAndLeavesOthersAlone) {
  const TempFolder root;
  WriteFile(root.path() / "v1" / "notes.txt", "mine");
  fs::permissions(root.path() / "v1", fs::perms::all);
  FolderWriter writer(root.path(), kFolderBytes);
  for (int number = 0; number < 30; ++number) ASSERT_TRUE(WriteNumber(writer, number));
  EXPECT_EQ(ReadTextFile(writer.folder() / "notes.txt"), "mine");
  EXPECT_EQ(fs::status(writer.folder()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(writer.folder() / RecordOf(29).FileName()).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST(FolderWriter, GoesOnWithoutItsLedgerOrItsFolder) {
  const TempFolder root;
  FolderWriter writer(root.path() / "cache", kFolderBytes);
  for (int number = 0; number < 30; ++number) {
    if (number == 5) fs::remove_all(root.path() / "cache");
    if (number == 17) fs::remove(writer.folder() / "ledger");
    if (number == 22) WriteFile(writer.folder() / "ledger", std::string(16, '\0'));
    ASSERT_TRUE(WriteNumber(writer, number));
    ASSERT_LE(BytesOnDisk(root.path()), kFolderBytes);
  }
  EXPECT_EQ(NumbersIn(writer.folder()).size(), 10);
}

TEST(FolderWriter, AFailedWriteLeavesNothing) {
  const TempFolder root;
  FolderWriter writer(root.path(), kFolderBytes);
  std::jthread([&] {
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit small = {kContentBytes / 2, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const auto failure = FailsWith("cannot write it", [&] { WriteNumber(writer, 1); });
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_TRUE(failure);
  }).join();
  EXPECT_LT(BytesOnDisk(root.path()), kContentBytes / 4);
  EXPECT_TRUE(WriteNumber(writer, 1));
}

TEST(FolderWriter, TwoHundredKillsLeaveSoundRecordsWithinTheSize) {
  const TempFolder root;
  const fs::path folder = FolderWriter(root.path(), kFolderBytes).folder();
  std::mt19937 random;
  for (int round = 0; round < 100; ++round) {
    std::array<pid_t, 2> writers{};
    for (pid_t& child : writers) {
      const unsigned first = random();
      child = fork();
      ASSERT_GE(child, 0);
      if (child > 0) continue;
      FolderWriter writer(root.path(), kFolderBytes);
      for (unsigned number = first;; ++number) WriteNumber(writer, static_cast<int>(number % 40));
    }
    for (const pid_t child : writers) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 6000));
      kill(child, SIGKILL);
      waitpid(child, nullptr, 0);
    }
    ASSERT_LE(BytesOnDisk(root.path()), kFolderBytes) << "round " << round;
    ASSERT_LE(NumbersIn(folder).size(), 10);
  }
  FolderWriter writer(root.path(), kFolderBytes);
  writer.Tidy();
  for (int number = 0; number < 10; ++number) ASSERT_TRUE(WriteNumber(writer, number));
  EXPECT_EQ(NumbersIn(folder).size(), 10);
}

TEST(Record, AnyChangedByteAnotherLengthOrAnotherNameIsRefusedAndDeleted) {
  const TempFolder folder;
  const fs::path path = folder.path() / RecordOf(1).FileName();
  std::vector<std::byte> contents(24);
  WriteRecord(folder.path(), RecordOf(2), contents, {});
  const std::string other = ReadTextFile(folder.path() / RecordOf(2).FileName());
  WriteRecord(folder.path(), RecordOf(1), contents, {});
  const std::string sound = ReadTextFile(path);
  std::vector<std::string> damaged = {"", sound.substr(0, sound.size() - 1), sound + " ", other};
  for (size_t i = 0; i < sound.size(); ++i) damaged.emplace_back(sound)[i] ^= 1;
  for (const std::string& bytes : damaged) {
    WriteFile(path, bytes);
    ASSERT_TRUE(FailsWith("is damaged", [&] { ReadRecord(folder.path(), RecordOf(1), contents); }));
    ASSERT_FALSE(fs::exists(path));
  }
}

TEST(WeightsDigest, FollowsTheContentsEvenIfAFileKeepsItsSizeAndTime) {
  const TempFolder folder;
  const fs::path first = folder.path() / "a", second = folder.path() / "b";
  const auto digest = [&](const std::vector<fs::path>& files, FileTime opened) {
    return WeightsDigest(files, opened, folder.path() / "memo").Get(std::chrono::minutes(1));
  };
  const auto now = FileTime::clock::now;
  WriteFile(first, "weights");
  WriteFile(second, "weights");
  const std::optional<Digest> original = digest({first}, now());
  ASSERT_TRUE(original);
  EXPECT_EQ(digest({second}, now()), original);
  EXPECT_FALSE(digest({first}, now() - std::chrono::hours(1))) << "it changed after it was opened";

  std::this_thread::sleep_for(std::chrono::milliseconds(2100));  // Younger files get no memo.
  EXPECT_EQ(digest({first}, now()), original);
  ASSERT_FALSE(fs::is_empty(folder.path() / "memo"));
  EXPECT_EQ(digest({first}, now()), original);
  const auto written = fs::last_write_time(first);
  std::fstream(first) << "W";
  fs::last_write_time(first, written);
  const std::optional<Digest> changed = digest({first}, now());
  EXPECT_TRUE(changed && changed != original);
}

}  // namespace
}  // namespace hadal
