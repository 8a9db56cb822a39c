#include "base/json.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <nlohmann/json.hpp>
#include <string>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"

namespace hadal {
namespace {

class JsonFileTest : public testing::Test {
 protected:
  nlohmann::json Read(std::string_view contents) {
    WriteFile(path, contents);
    return ReadJsonFile(path);
  }

  TempFolder folder;
  std::filesystem::path path = folder.path() / "config.json";
};

TEST_F(JsonFileTest, AcceptsByteOrderMarkAndCrlf) {
  EXPECT_EQ(Read("\xef\xbb\xbf{\r\n\"a\": 1\r\n}\r\n").dump(), R"({"a":1})");
}

TEST_F(JsonFileTest, NonFiniteNumbersBecomeStrings) {
  EXPECT_EQ(Read(R"({"a": [NaN, -Infinity,Infinity], "b": "\"NaN\\", "c": -1})").dump(),
            R"({"a":["NaN","-Infinity","Infinity"],"b":"\"NaN\\","c":-1})");
}

TEST_F(JsonFileTest, RefusalsNameTheFileAndTheCause) {
  EXPECT_TRUE(FailsWith("config.json: cannot open it", [&] { ReadJsonFile(path); }));
  EXPECT_TRUE(FailsWith("config.json: is not valid JSON", [&] { Read(""); }));
  EXPECT_TRUE(FailsWith("line 2", [&] { Read("{\n\"a\" 1}"); }));
  EXPECT_TRUE(FailsWith("is not valid JSON", [&] { Read(R"({"a": "\)"); }));
  EXPECT_TRUE(FailsWith("expected a JSON object, found array", [&] { Read("[]"); }));
  EXPECT_TRUE(FailsWith("UTF-16", [&] { Read("\xff\xfe{"); }));
  EXPECT_TRUE(FailsWith("git lfs pull", [&] { Read("version https://git-lfs.github.com/"); }));
  EXPECT_TRUE(FailsWith("the limit is 4", [&] { ReadTextFile(path, 4); }));
}

TEST_F(JsonFileTest, PipeIsRefusedWithoutWaitingForAWriter) {
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_TRUE(FailsWith("is not a regular file", [&] { ReadJsonFile(path); }));
}

TEST(ParseJsonTest, LimitsNestingButNotBracketsInStrings) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(ParseJson(nested(kMaxJsonDepth), "text").is_array());
  EXPECT_TRUE(ParseJson('"' + nested(1000) + '"', "text").is_string());
  EXPECT_TRUE(
      FailsWith("text: JSON is nested", [&] { ParseJson(nested(kMaxJsonDepth + 1), "text"); }));
}

}  // namespace
}  // namespace hadal
