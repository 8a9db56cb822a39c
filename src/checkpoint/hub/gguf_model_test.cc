#include <gtest/gtest.h>

#include "base/testing/errors.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/shards.h"
#include "checkpoint/testing/mock_hub.h"
#include "checkpoint/testing/write_gguf.h"

namespace hadal {
namespace {

class GgufHubTest : public MockHubTest {
 protected:
  static constexpr const char* kFirst = "Q2_K/m-Q2_K-00001-of-00002.gguf";
  static constexpr const char* kSecond = "Q2_K/m-Q2_K-00002-of-00002.gguf";

  GgufHubTest() {
    // The header takes more than one read.
    const GgufDraft model = {
        {{"general.architecture", "deepseek41"}, {"long", std::string(300'000, 'x')}},
        {{"token_embd.weight", {{10'000, 8}, std::string(320'000, 'w')}}}};
    const GgufDraft drafter = {{{"general.architecture", "dflash"},
                                {"dflash.embedding_length", 8},
                                {"dflash.hyper_connection.count", 4},
                                {"dflash.hyper_connection.single_pass", true}}};
    const GgufDraft tower = {
        {{"clip.projector_type", "deepseek41v"}, {"clip.vision.projection_dim", 8}}};
    const std::vector<GgufDraft> parts = model.Split(2);
    files = {{"README.md", "unneeded"},
             {kFirst, parts[0].Bytes()},
             {kSecond, parts[1].Bytes()},
             {"m-Q8_0.gguf", model.Bytes()},
             {"dspark-m-Q2_K.gguf", drafter.Bytes()},
             {"dspark-m-BF16.gguf", drafter.Bytes() + " "},
             {"mmproj-F16.gguf", tower.Bytes()}};
  }

  std::filesystem::path ResolveTag(const std::string& tag, ModelFiles wanted = ModelFiles::kAll,
                                   const ModelPreview& check = {}) const {
    return ResolveModel("owner/name:" + tag, wanted, options, check);
  }
  std::filesystem::path Snapshot() const { return ModelCache() / "snapshots" / commit; }
};

TEST_F(GgufHubTest, FetchesOneQuantisationWithItsDrafterAndTower) {
  EXPECT_EQ(ResolveTag("q2_k"), Snapshot() / kFirst);
  EXPECT_EQ(ListFolder(Snapshot()),
            (std::vector<std::string>{"Q2_K", "dspark-m-Q2_K.gguf", "mmproj-F16.gguf"}));
  EXPECT_EQ(ReadTextFile(Snapshot() / kSecond), files[kSecond]);
  EXPECT_EQ(hub.CountRequests("Q8_0") + hub.CountRequests("BF16"), 0);
  EXPECT_EQ(GgufModel(Snapshot() / kFirst).AllFiles().size(), 4);

  const int requests = storage.CountRequests("");
  ResolveTag("Q2_K");
  EXPECT_EQ(storage.CountRequests(""), requests);
  EXPECT_EQ(Resolve(), Snapshot() / "m-Q8_0.gguf");
}

TEST_F(GgufHubTest, RefusesBeforeAnyWeightIsFetched) {
  const ModelPreview refuse = [&](const std::filesystem::path& path, int64_t download_bytes) {
    EXPECT_EQ(download_bytes, files[kFirst].size() + files[kSecond].size() +
                                  files["dspark-m-Q2_K.gguf"].size() +
                                  files["mmproj-F16.gguf"].size());
    EXPECT_EQ(GgufModel(path).main.Find("token_embd.weight")->bytes.back(), std::byte{0});
    Fail(ErrorCode::kUnsupported, "{}: is refused", path.string());
  };
  EXPECT_TRUE(FailsWith(fmt::format("owner/name/{}: is refused", kFirst),
                        [&] { ResolveTag("Q2_K", ModelFiles::kAll, refuse); }));
  EXPECT_TRUE(FailsWith("is refused", [&] { PreviewModel("owner/name:Q2_K", options, refuse); }));
  EXPECT_TRUE(FailsWith("no GGUF file has the tag Q3_K", [&] { ResolveTag("Q3_K"); }));
  files[kSecond].pop_back();
  EXPECT_TRUE(FailsWith("00002.gguf: is truncated", [&] { ResolveTag("Q2_K"); }));
  files.erase(kSecond);
  EXPECT_TRUE(FailsWith("part 2 of 2 is missing", [&] { ResolveTag("Q2_K"); }));
  EXPECT_FALSE(std::filesystem::exists(ModelCache() / "blobs"));
}

TEST_F(GgufHubTest, HeadersAloneServeRandomWeights) {
  const GgufModel model(ResolveTag("Q2_K", ModelFiles::kWithoutWeights));
  EXPECT_EQ(model.AllFiles().size(), 4);
  EXPECT_FALSE(std::filesystem::exists(ModelCache() / "blobs"));
}

TEST_F(GgufHubTest, CachedCopyServesOfflineUnlessItIsDamaged) {
  const std::filesystem::path path = ResolveTag("Q2_K");
  const int requests = hub.CountRequests("");
  options.offline = true;
  EXPECT_EQ(ResolveTag("Q2_K"), path);
  EXPECT_TRUE(FailsWith("HF_HUB_OFFLINE", [&] { ResolveTag("Q8_0"); }));
  WriteFile(BlobOf(kSecond), files[kSecond].substr(0, files[kSecond].size() - 1) + "!");
  EXPECT_TRUE(FailsWith("is damaged", [&] { ResolveTag("Q2_K"); }));
  EXPECT_TRUE(FailsWith("is damaged", [&] { ResolveModel(path, ModelFiles::kAll, options); }));
  EXPECT_EQ(hub.CountRequests(""), requests);

  options.offline = false;
  WriteFile(BlobOf(kFirst), "no header");
  ResolveTag("Q2_K");
  for (const char* name : {kFirst, kSecond})
    EXPECT_EQ(ReadTextFile(Snapshot() / name), files[name]);
}

}  // namespace
}  // namespace hadal
