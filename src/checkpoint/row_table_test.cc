#include "checkpoint/row_table.h"

#include <gtest/gtest.h>

#include <numeric>
#include <string>
#include <vector>

#include "base/testing/temp_folder.h"

namespace hadal {
namespace {

constexpr int kTableWidth = 96;

std::vector<float> RowsOfTable(RowTable& table, const std::vector<int32_t>& rows) {
  std::vector<float> out(rows.size() * kTableWidth, -1);
  table.Read(rows, Tensor::Dense(out.data(), DType::kF32, std::ssize(rows), kTableWidth));
  EXPECT_EQ(table.TakeFailure(), std::nullopt);
  return out;
}

TEST(RowTable, GivesTheSameRowsFromTheDiskAndFromMemory) {
  constexpr int kRows = 200;  // Some lie across the edges of blocks.
  std::string bytes = "odd";
  for (int i = 0; i < kRows * kTableWidth; ++i) bytes += static_cast<char>(0x38 + i / 96 % 8);
  for (int i = 0; i < kRows * 3; ++i) bytes += static_cast<char>(127 + i % 3);
  const TempFolder folder;
  const std::filesystem::path path = folder.path() / "table";
  WriteFile(path, bytes);
  RowTable table({.values = {path, 3}, .scales = {path, 3 + kRows * kTableWidth}}, kRows,
                 kTableWidth);
  table.Open();

  std::vector<int32_t> rows(kRows + 1);
  std::iota(rows.rbegin(), rows.rend(), RowTable::kZeros);
  std::vector<float> wanted;
  for (const int32_t row : rows) {
    for (int col = 0; col < kTableWidth; ++col) {
      wanted.push_back(row < 0 ? 0 : static_cast<float>((8 + row % 8) << col / 32) / 8);
    }
  }
  EXPECT_EQ(RowsOfTable(table, rows), wanted);
  EXPECT_EQ(RowsOfTable(table, rows), wanted);
  EXPECT_EQ(table.bytes_read(), table.bytes());
  for (const RowTable::Plane plane : {RowTable::kScales, RowTable::kValues}) {
    table.KeepInMemory(plane);
    EXPECT_EQ(RowsOfTable(table, rows), wanted);
  }
}

TEST(RowTable, DoesNotKeepARowThatCouldNotBeRead) {
  const std::string bytes = std::string(kTableWidth, 0x38) + std::string(3, 127);
  const TempFolder folder;
  const std::filesystem::path path = folder.path() / "table";
  WriteFile(path, "");
  RowTable table({.values = {path, 0}, .scales = {path, kTableWidth}}, 1, kTableWidth);
  table.Open();
  std::vector<float> out(kTableWidth);
  table.Read(std::vector{0}, Tensor::Dense(out.data(), DType::kF32, 1, kTableWidth));
  EXPECT_NE(table.TakeFailure(), std::nullopt);
  File(path, File::Mode::kAppend).Append(bytes);
  EXPECT_EQ(RowsOfTable(table, {0}), std::vector<float>(kTableWidth, 1));
}

TEST(RowTable, ReadsARepeatedRowOnceAndCountsItsBytes) {
  const TempFolder folder;
  RowTable table({}, 100, kTableWidth);
  table.Open();
  const std::vector<int32_t> rows = {9, 3, RowTable::kZeros, 9, 7, RowTable::kZeros, 3, 9};
  const std::vector<float> made_up = RowsOfTable(table, rows);
  EXPECT_EQ(table.bytes_read(), 0);
  table.WriteStandIn(folder.path(), table.bytes());
  EXPECT_EQ(RowsOfTable(table, rows), made_up);
  EXPECT_EQ(table.bytes_read(), 3 * table.bytes() / 100);
}

TEST(RowTable, AStandInHoldsTheFirstMadeUpRowsAndLeavesNoFile) {
  const TempFolder folder;
  RowTable table({}, 1000, kTableWidth);
  table.Open();
  const std::vector<float> made_up = RowsOfTable(table, {0, 99, 7});
  table.WriteStandIn(folder.path(), table.bytes() / 10);
  EXPECT_EQ(RowsOfTable(table, {0, 99, 907}), made_up);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

}  // namespace
}  // namespace hadal
