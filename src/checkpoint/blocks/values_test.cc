#include "checkpoint/blocks/values.h"

#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/testing/shared_data.h"
#include "checkpoint/stored_matrix.h"

namespace hadal::blocks {
namespace {

std::vector<float> DecodeBlock(WeightFormat format, const std::vector<uint8_t>& bytes, int cols) {
  const StoredMatrix matrix = {.format = format,
                               .rows = 1,
                               .cols = cols,
                               .values = reinterpret_cast<const std::byte*>(bytes.data())};
  std::vector<float> values(cols);
  matrix.DecodeRow(0, values.data());
  return values;
}

class PublishedBlocksTest : public SharedDataTest {
 protected:
  static nlohmann::json Vectors() {
    return nlohmann::json::parse(std::ifstream(kSharedFolder / "data/gguf/blocks.json"));
  }
};

TEST_F(PublishedBlocksTest, EveryTypeEqualsItsVectors) {
  const nlohmann::json types = Vectors().at("types");
  ASSERT_GE(types.size(), 24);
  for (const auto& [name, type] : types.items()) {
    const std::optional<WeightFormat> format = FormatOfGgufType(type.at("id"));
    ASSERT_TRUE(format) << name;
    EXPECT_EQ(TraitsOf(*format).name, name);
    EXPECT_EQ(RowBytes(*format, type.at("block_values")), type.at("block_bytes")) << name;
    for (const nlohmann::json& test : type.at("cases")) {
      const std::string hex = test.at("hex");
      std::vector<uint8_t> bytes(hex.size() / 2);
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = std::stoi(hex.substr(2 * i, 2), {}, 16);
      const std::vector<float> expected = test.at("values");
      EXPECT_EQ(DecodeBlock(*format, bytes, expected.size()), expected)
          << name << ", " << test.at("what");
    }
  }
}

TEST_F(PublishedBlocksTest, EveryEntryOfEveryCodebookIsThePublishedOne) {
  const nlohmann::json books = Vectors().at("codebooks");
  for (const WeightFormat format : kFormats) {
    const BlockType type = TypeOf(format);
    if (type.book == Book::kNone) continue;
    const bool ternary = type.book == Book::kIq1;
    const auto codes = std::bit_cast<std::array<uint8_t, 16>>(TableOf(format));
    const std::vector<std::vector<int>> entries = books.at(ternary ? "IQ1" : type.name);
    ASSERT_EQ(entries.size(), BookSize(type.book));
    for (size_t index = 0; index < entries.size(); ++index) {
      const uint32_t nibbles = kCodebooks.entries[BookStart(type.book) + index];
      for (int i = 0; i < EntryValues(type.book); ++i) {
        ASSERT_EQ(codes[nibbles >> (i % 4 * 8 + i / 4 * 4) & 15] - type.zero,
                  ternary ? 8 * entries[index][i] + 1 : entries[index][i])
            << type.name << ", entry " << index;
      }
    }
  }
}

TEST(BlocksTest, SecondNibblesAreTheSecondHalfOfABlock) {
  std::vector<uint8_t> block(18, 0x88);
  block[0] = 0x00, block[1] = 0x38;  // 0.5
  block[2] = 0xf0;
  std::vector<float> expected(32);
  expected[0] = -4, expected[16] = 3.5;
  EXPECT_EQ(DecodeBlock(WeightFormat::kQ4Zero, block, 32), expected);
}

TEST(BlocksTest, TheEighthSignMakesTheParityEven) {
  std::vector<uint8_t> block(66);
  block[1] = 0x3c;  // 1
  block[6] = 0x02;  // The second sign. Entry 0 is all eights.
  block[9] = 0x10;  // A scale of 3/8.
  const std::vector<float> values = DecodeBlock(WeightFormat::kIq2Xxs, block, 256);
  EXPECT_THAT(std::span(values).first(9), testing::ElementsAre(3, -3, 3, 3, 3, 3, 3, -3, 3));
  EXPECT_EQ(values[32], 1);
}

TEST(BlocksTest, OtherTypesAreNoMatrixFormat) {
  for (const uint32_t id : {4U, 9U, 26U, 133U, UINT32_MAX})
    EXPECT_FALSE(FormatOfGgufType(id)) << id;
}

}  // namespace
}  // namespace hadal::blocks
