// The container, and which files make up a model.
#include <gtest/gtest.h>

#include <cstring>
#include <limits>

#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/testing/write_gguf.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

GgufDraft SmallGguf(const std::string& architecture = "deepseek4") {
  return {{{"general.architecture", architecture}, {architecture + ".block_count", 1}},
          {{"token_embd.weight", {{3, 32}, std::string(3 * 34, 'a'), 8}},
           {"output_norm.weight", {{2}, BytesOfValues<float>({1.5F, -2})}}}};
}

GgufDraft SmallDrafter(int width = 32) {
  return {{{"general.architecture", "dflash"},
           {"dflash.embedding_length", width},
           {"dflash.hyper_connection.count", 4}},
          {{"fc.weight", {{1}, "1234"}}}};
}

class GgufTest : public testing::Test {
 protected:
  // Deep enough that no search leaves the test's own folder.
  fs::path At(const std::string& name) const { return folder_.path() / "a/b" / name; }

  testing::AssertionResult Refuses(const std::string& bytes, std::string_view words) const {
    WriteFile(At("m.gguf"), bytes);
    return FailsWith(words, [&] { GgufModel(At("m.gguf")).AllFiles(); });
  }

  void WriteParts(const GgufDraft& whole) const {
    const std::vector<GgufDraft> parts = whole.Split(3);
    for (int i = 0; i < 3; ++i) parts[i].Write(Part(i + 1));
  }
  fs::path Part(int number) const { return At(fmt::format("Q2/m-{:05}-of-00003.gguf", number)); }

 private:
  TempFolder folder_;
};

// With a number in place of the bytes that lie `skip` after the end of `mark`.
template <typename T>
std::string Patched(std::string bytes, std::string_view mark, int skip, T number) {
  std::memcpy(bytes.data() + bytes.find(mark) + mark.size() + skip, &number, sizeof(number));
  return bytes;
}

TEST_F(GgufTest, ReadsKeysAndTensorsAtAnyAlignment) {
  GgufDraft draft = SmallGguf();
  draft.keys.update({{"big", INT64_MAX},
                     {"share", 0.95},
                     {"same", {2.0, 2.0}},
                     {"mixed", {1, 2}},
                     {"words", {"a", "", "bc"}},
                     {"nan", std::numeric_limits<float>::quiet_NaN()}});
  for (const int alignment : {1, 32, 4096}) {
    draft.keys["general.alignment"] = alignment;
    const GgufModel model(draft.Write(At("m.gguf")));
    const GgufKeys& keys = model.main.keys();
    EXPECT_EQ(keys.Integer("big"), INT64_MAX);
    EXPECT_EQ(keys.Number("share"), 0.95);
    EXPECT_EQ(keys.Integer("same"), 2);
    EXPECT_EQ(keys.Texts("words"), (std::vector<std::string_view>{"a", "", "bc"}));
    EXPECT_TRUE(FailsWith("mixed: its items differ", [&] { keys.Integer("mixed"); }));
    EXPECT_TRUE(FailsWith("share: expected a whole number", [&] { keys.Integer("share"); }));
    EXPECT_TRUE(FailsWith("nan: expected a finite number", [&] { keys.Number("nan"); }));
    EXPECT_TRUE(FailsWith("absent: this key is missing", [&] { keys.Text("absent"); }));
    std::vector<float> row(2);
    model.main.Find("output_norm.weight")->AsMatrix().DecodeRow(0, row.data());
    EXPECT_EQ(row, (std::vector{1.5F, -2.0F}));
    const GgufTensor& embedding = *model.main.Find("token_embd.weight");
    EXPECT_EQ(embedding.shape, (Shape{3, 32}));
    EXPECT_EQ(TraitsOf(embedding.AsMatrix().format).name, "Q8_0");
  }
}

TEST_F(GgufTest, EveryCutIsCalledTruncated) {
  const std::string whole = SmallGguf().Bytes();
  for (size_t size = 0; size < whole.size(); ++size) {
    ASSERT_TRUE(Refuses(whole.substr(0, size), "m.gguf: is truncated")) << size;
  }
}

TEST_F(GgufTest, ImpossibleNumbersAreNamed) {
  const std::string good = SmallGguf().Bytes();
  const auto entry = [&](int skip, auto number) {
    return Patched(good, "token_embd.weight", skip, number);
  };
  EXPECT_TRUE(Refuses("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"));
  EXPECT_TRUE(Refuses("<html>", "is not a GGUF file"));
  EXPECT_TRUE(Refuses(Patched(good, "GGUF", 0, 1), "version 1"));
  EXPECT_TRUE(Refuses(Patched(good, "GGUF", 0, 3 << 24), "big-endian"));
  EXPECT_TRUE(Refuses(Patched(good, "GGUF", 4, UINT64_MAX), "18446744073709551615 tensors"));
  EXPECT_TRUE(Refuses(Patched(good, "GGUF", 12, int64_t{1} << 40), "1099511627776 keys"));
  EXPECT_TRUE(
      Refuses(Patched(good, "GGUF", 12, 70000) + std::string(1 << 20, 0), "limit is 65536"));
  EXPECT_TRUE(Refuses(Patched(good, "block_count", 0, 13), "block_count: has the unknown type 13"));
  EXPECT_TRUE(Refuses(Patched(good, "architecture", 4, INT64_MAX), "string of general.arch"));
  EXPECT_TRUE(Refuses(entry(0, 5), "token_embd.weight: has 5 dimensions"));
  EXPECT_TRUE(Refuses(entry(4, int64_t{0}), "impossible extent 0"));
  EXPECT_TRUE(Refuses(entry(12, int64_t{1} << 60), "impossible extent"));
  EXPECT_TRUE(Refuses(entry(4, int64_t{31}), "rows of 31 values, but Q8_0 has blocks of 32"));
  EXPECT_TRUE(Refuses(entry(20, 35), "token_embd.weight: has the type TQ2_0"));
  EXPECT_TRUE(Refuses(entry(20, 140), "type 140 (one of ik_llama.cpp's own)"));
  EXPECT_TRUE(Refuses(entry(24, int64_t{8}), "not a multiple of the alignment"));
  EXPECT_TRUE(Refuses(entry(24, int64_t{0}), "overlaps"));
  EXPECT_TRUE(Refuses(entry(24, UINT64_MAX - 31), "is truncated"));
  EXPECT_TRUE(Refuses(SmallGguf("gemma3").Bytes(), "'gemma3' is not supported"));
  EXPECT_TRUE(Refuses(SmallDrafter().Bytes(), "this is a drafter"));
}

TEST_F(GgufTest, HeaderIsKnownToBeWholeWithoutTheRest) {
  const std::string whole = SmallGguf().Bytes();
  const size_t end = whole.find("token_embd.weight") + 17 + 32;
  EXPECT_FALSE(HoldsGgufHeader(std::string_view(whole).substr(0, end - 1), std::ssize(whole)));
  EXPECT_TRUE(HoldsGgufHeader(std::string_view(whole).substr(0, end), std::ssize(whole)));
  EXPECT_TRUE(HoldsGgufHeader("<html>", 1000));
}

TEST_F(GgufTest, ExtentTellsTheTwoKindsOfE4m3Apart) {
  GgufDraft draft = SmallGguf();
  for (const char* name : {"a", "z"}) {  // The last one ends with the file.
    for (const int block_bytes : {32, 33}) {
      draft.tensors[name] = {{40, 64}, std::string(40 * 2 * block_bytes, 1), kGgufE4m3};
      EXPECT_EQ(GgufModel(draft.Write(At("m.gguf"))).main.Find(name)->row_bytes, 2 * block_bytes);
    }
  }
}

TEST_F(GgufTest, AnyPartOrTheirFolderNamesTheModel) {
  WriteParts(SmallGguf());
  WriteFile(At("Q2/config.json"), "{}");
  for (const fs::path& path : {Part(1), Part(3), At("Q2"), At("")}) {
    EXPECT_EQ(FindGguf(path), Part(1)) << path;
  }
  EXPECT_EQ(GgufModel(Part(1)).main.tensors.size(), 2);
  EXPECT_EQ(FindGguf(SmallGguf().Write(At("sha256-1234"))), At("sha256-1234"));
  SmallGguf().Write(At("Q2/other.GGUF"));
  EXPECT_TRUE(FailsWith("holds 2 GGUF models", [&] { FindGguf(At("Q2")); }));
  WriteFile(At("Q2/model.safetensors"), "");
  EXPECT_EQ(FindGguf(At("Q2")), std::nullopt);
}

TEST_F(GgufTest, MissingAndMisplacedPartsAreNamed) {
  const auto open = [&] { GgufModel(Part(1)).AllFiles(); };
  WriteParts(SmallGguf());
  fs::rename(Part(3), At("kept"));
  EXPECT_TRUE(FailsWith("m-00003-of-00003.gguf: part 3 of 3 is missing", open));
  fs::copy(Part(2), Part(3));
  EXPECT_TRUE(FailsWith("is not part 3", open));
  fs::remove(Part(3));
  fs::rename(At("kept"), At("m-Engram-IQ4_NL.gguf"));
  EXPECT_NO_THROW(open());
  fs::rename(Part(1), At("renamed.gguf"));
  EXPECT_TRUE(FailsWith("the first part is missing", open));
  EXPECT_TRUE(
      FailsWith("must end in -00001-of-00003", [&] { GgufModel(At("renamed.gguf")).AllFiles(); }));
}

TEST_F(GgufTest, TakesTheNearestDrafterThatFits) {
  const fs::path model = SmallGguf().Write(At("Q2/m-0731-Q2_K.gguf"));
  const auto drafter = [&] {
    const GgufModel opened(model);
    return opened.drafter ? opened.drafter->path() : fs::path();
  };
  SmallDrafter(/*width=*/64).Write(At("Q2/dspark-wide.gguf"));
  WriteFile(At("Q2/mtp-broken.gguf"), "GGUF");
  EXPECT_EQ(drafter(), "");
  EXPECT_EQ(GgufModel(model).notes.size(), 2);
  for (const char* better : {"dspark-m-Q2_K.gguf", "DSpark/m-0731-BF16.gguf",
                             "dspark-m-0731-Q4_0.gguf", "Q2/dspark-x.gguf"}) {
    SmallDrafter().Write(At(better));
    EXPECT_EQ(drafter(), At(better));
  }
  fs::resize_file(At("Q2/dspark-x.gguf"), fs::file_size(At("Q2/dspark-x.gguf")) - 1);
  EXPECT_TRUE(FailsWith("dspark-x.gguf: is truncated", drafter));
}

TEST(GgufTagTest, ChoosesAsLlamaCppDoes) {
  const std::vector<std::string> files = {"README.md",
                                          "UD-Q2_K_XL/m-UD-Q2_K_XL-00002-of-00002.gguf",
                                          "UD-Q2_K_XL/m-UD-Q2_K_XL-00001-of-00002.gguf",
                                          "dspark-m-Q2_K.gguf",
                                          "m-DSpark-Q2_K.gguf",
                                          "m-IQ2XXS-v2-imatrix.gguf",
                                          "m-IQ2XXS-v2.gguf",
                                          "m-MTP-Q8_0.gguf",
                                          "m-imatrix.gguf",
                                          "mmproj-Q4_K_M.gguf",
                                          "MTP/m-Q4_K_M.gguf",
                                          "z.q8_0.gguf"};
  const auto choose = [&](const char* tag) { return ChooseGgufModel("o/n", files, tag); };
  EXPECT_EQ(choose("q2_k_xl"), files[2]);
  EXPECT_EQ(choose("UD-Q2_K_XL"), files[2]);
  EXPECT_EQ(choose("Q2_K"), files[4]);
  EXPECT_EQ(choose("m-IQ2XXS-v2"), files[6]);
  EXPECT_EQ(choose("m-IQ2XXS-v2-imatrix.gguf"), files[5]);
  EXPECT_EQ(choose(""), files.back());
  EXPECT_TRUE(FailsWith("no GGUF file has the tag K_XL; it has UD-Q2", [&] { choose("K_XL"); }));
  EXPECT_EQ(ListGgufModels(files).size(), 5);
}

}  // namespace
}  // namespace hadal
