#include "cache/portable_layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "cache/key_chain.h"

namespace hadal {
namespace {

using Bytes = std::vector<std::byte>;

Bytes RandomBytes(int64_t count) {
  std::mt19937 random(count);
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

int NibbleAt(const std::byte* bytes, int index) {
  return static_cast<int>(bytes[index / 2]) >> (index % 2 * 4) & 15;
}

TEST(PageOrder, SplitKeysBecomeEntriesAndComeBack) {
  constexpr int kKeys = 32;
  for (const CacheFormat format : {CacheFormat::kIndexFp8, CacheFormat::kIndexFp4}) {
    const int64_t entry_bytes = EntryBytes(format, kIndexDim);
    const int64_t value_bytes = entry_bytes - 4;
    const Bytes split = RandomBytes(kKeys * entry_bytes);
    Bytes entries(split.size()), again(split.size());
    ToEntryOrder(PageOrder::kSplitKeys, format, split, entries.data());
    for (int key = 0; key < kKeys; ++key) {
      const std::byte* entry = &entries[key * entry_bytes];
      ASSERT_TRUE(std::equal(entry + value_bytes, entry + entry_bytes,
                             &split[kKeys * value_bytes + 4 * key]));
      for (int i = 0; i < 2 * value_bytes; ++i) {
        const int place = format == CacheFormat::kIndexFp8 ? i : i / 8 * 8 + i % 8 / 2 + i % 2 * 4;
        ASSERT_EQ(NibbleAt(entry, i), NibbleAt(&split[key * value_bytes], place));
      }
    }
    FromEntryOrder(PageOrder::kSplitKeys, format, entries, again.data());
    EXPECT_EQ(again, split);
  }
}

TEST(PortableLayout, RanksThatEachHoldSomeHeadsFillWholePages) {
  // Two pools of two entries. The first has two keys and two values of one byte each.
  const PortableLayout layout = {
      .pools = {{.entries = 2, .entry_bytes = 4, .ways = 2}, {.entries = 2, .entry_bytes = 1}}};
  const Parcel parcel = {.num_pages = 2};
  std::vector<uint8_t> pages(layout.BytesOf(parcel)), staged(layout.StagedBytesOf(parcel));
  std::iota(pages.begin(), pages.end(), 0);
  const auto bytes = [](std::vector<uint8_t>& values) {
    return reinterpret_cast<std::byte*>(values.data());
  };
  std::vector<uint8_t> again(pages.size());
  for (const int part : {0, 1}) {
    layout.ToStaged(parcel, {.parts = {part, 0}}, bytes(pages), bytes(staged));
    layout.FromStaged(parcel, {.parts = {part, 0}}, bytes(staged), bytes(again));
  }
  EXPECT_EQ(staged, (std::vector<uint8_t>{1, 3, 5, 7, 11, 13, 15, 17, 8, 9, 18, 19}));
  EXPECT_EQ(again, pages);
}

TEST(KeyChain, AKeyCoversTheModelTheSaltTheImagesAndEveryEarlierToken) {
  const std::vector<int32_t> tokens(2 * kPageTokens + 1, 7);
  const auto last_key = [](const std::vector<int32_t>& all, uint8_t model, std::string_view salt,
                           uint32_t image) {
    const std::vector<ImageSpan> images = {
        {5, std::make_shared<Image>(Image{.digest = {0, 0, 0, 0, 0, 0, 0, image}})}};
    KeyChain chain({model}, 1, salt, images);
    chain.Append(std::span(all).first(100));
    chain.Append(std::span(all).subspan(100));
    EXPECT_EQ(chain.keys().size(), 2);
    return chain.keys().back();
  };
  std::set<Digest> keys = {last_key(tokens, 0, "", 0), last_key(tokens, 1, "", 0),
                           last_key(tokens, 0, "a", 0), last_key(tokens, 0, "", 1)};
  for (const int changed : {0, kPageTokens, 2 * kPageTokens}) {
    std::vector<int32_t> other = tokens;
    ++other[changed];
    keys.insert(last_key(other, 0, "", 0));
  }
  EXPECT_EQ(keys.size(), 7);
  std::vector<int32_t> longer = tokens;
  longer.push_back(3);
  EXPECT_EQ(last_key(longer, 0, "", 0), last_key(tokens, 0, "", 0));
}

}  // namespace
}  // namespace hadal
