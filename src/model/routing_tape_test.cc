#include "model/routing_tape.h"

#include <gtest/gtest.h>

#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"

namespace hadal {
namespace {

class Traces : public testing::Test {
 protected:
  RoutingTape TapeOf(const std::vector<std::vector<char>>& files) const {
    std::vector<std::filesystem::path> paths;
    for (const std::vector<char>& bytes : files) {
      WriteFile(paths.emplace_back(folder_.path() / std::to_string(paths.size())),
                {bytes.data(), bytes.size()});
    }
    ModelConfig config;
    config.num_hidden_layers = 4;
    config.moe.n_routed_experts = 300;
    config.moe.num_experts_per_tok = 2;
    return {paths, config};
  }

 private:
  TempFolder folder_;
};

TEST_F(Traces, PlayOnceInOrderAndThenUnderOtherNumbers) {
  const RoutingTape tape =
      TapeOf({{1, 2, 2, 0, 10, 11, 20, 21, 10, 13, 22, 23}, {2, 1, 2, 1, 30, 0, 31, 1}});
  EXPECT_EQ(tape.lap_tokens(), 3);
  EXPECT_FALSE(tape.Covers(0));
  EXPECT_FALSE(tape.Covers(3));
  const std::vector<int32_t> whole = tape.Table(2);
  EXPECT_EQ(std::ssize(whole), tape.table_values());
  EXPECT_EQ(std::vector(whole.begin(), whole.begin() + 6), (std::vector{20, 21, 22, 23, 30, 287}));

  const std::vector<int32_t> partly = tape.Table(1);
  std::set<int32_t> renumbered, drawn;
  for (size_t lap = 0; lap < partly.size(); lap += 6) {
    EXPECT_EQ(partly[lap], partly[lap + 2]);
    EXPECT_NE(partly[lap + 4], partly[lap + 5]);
    renumbered.insert(partly[lap]);
    drawn.insert(partly[lap + 4]);
  }
  EXPECT_GT(renumbered.size(), 30);
  EXPECT_GT(drawn.size(), 30);
  for (int prompt = 0; prompt < 40; ++prompt) {
    EXPECT_GE(tape.PromptRow(prompt, prompt), tape.decode_rows());
    EXPECT_LT(tape.PromptRow(prompt, prompt), 2 * tape.decode_rows());
  }
}

TEST_F(Traces, ThatDoNotSuitTheModelAreRefusedWithTheCause) {
  const auto refused = [&](const std::string& cause, const std::vector<char>& bytes) {
    return FailsWith(cause, [&] { TapeOf({bytes}); });
  };
  EXPECT_TRUE(refused("is not a routing trace", {}));
  EXPECT_TRUE(refused("has 3 experts for each token", {0, 1, 3, 0, 1, 2, 3}));
  EXPECT_TRUE(refused("ends within a token", {0, 1, 2, 0, 1, 2, 3}));
  EXPECT_TRUE(refused("names expert 300", {0, 1, 2, 1, 1, 0, 44, 1}));
  EXPECT_TRUE(refused("none of the model's layers", {4, 1, 2, 0, 1, 2}));
}

}  // namespace
}  // namespace hadal
