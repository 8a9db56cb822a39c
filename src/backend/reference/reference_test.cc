// Holds the reference to values worked out by hand. Whole models hold it to transformers.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "backend/reference/attention.h"
#include "backend/reference/cache_entry.h"
#include "backend/reference/dense.h"
#include "backend/reference/sampling.h"

namespace hadal::reference {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

// A few f32 roundings of values below 8.
auto Near(const std::vector<float>& expected) { return Pointwise(FloatNear(1e-5F), expected); }

Tensor View(std::vector<float>& values, int rows = 1) {
  return Tensor::Dense(values.data(), DType::kF32, rows, std::ssize(values) / rows);
}

TEST(Reference, RotationPairsNeighboursOrHalves) {
  const std::vector<float> frequencies = {std::numbers::pi_v<float> / 4, 0};
  const Rotation quarter_turn({frequencies.data()}, 2, 4);
  std::vector<float> x = {1, 2, 3, 4};
  quarter_turn.Interleaved(x);
  EXPECT_THAT(x, Near({-2, 1, 3, 4}));
  quarter_turn.UndoInterleaved(x);
  quarter_turn.HalfSplit(x);
  EXPECT_THAT(x, Near({-3, 2, 1, 4}));
}

TEST(Reference, ASinkTakesWeightAndGivesNoValue) {
  const std::vector<float> query = {std::log(2.0F), 0};
  const std::vector<float> first = {1, 8};
  const std::vector<float> second = {0, 4};
  std::vector<float> out(2);
  // The weights are 2, 1 and the sink's 5.
  Attend({.query = query, .sink = std::log(5.0F), .out = out},
         std::vector<ConstVector>{first, second});
  EXPECT_THAT(out, Near({0.25F, 2.5F}));
}

TEST(Reference, Fp8EntriesScaleEachGroupByAPowerOfTwo) {
  std::vector<float> entry(kLatentDim);
  entry[0] = 449;      // Just too large for a scale of 1, so the steps near it are 32.
  entry[1] = 17;       // A tie between 16 and 18.
  entry[2] = 0.001F;   // Under half of the least step, 2 * 2^-9.
  entry[64] = 0.001F;  // In a group of its own: 262.1 * 2^-18.
  entry[448] = 259;    // BF16, and a tie between 258 and 260.
  RoundLikeEntry(CacheFormat::kEntryFp8, entry);
  EXPECT_THAT((std::vector{entry[0], entry[1], entry[2], entry[64], entry[448]}),
              ElementsAre(448, 16, 0, 0x1p-10F, 260));
}

TEST(Reference, Fp4EntriesTakeTheNearestE4m3AsTheirScale) {
  std::vector<float> entry(kLatentDim);
  entry[0] = 7;         // 7 / 6 is nearest to 1.125, which leaves 7 just out of range.
  entry[1] = -2.8125F;  // A tie between 2 and 3 times that.
  entry[16] = 0.001F;   // In a group of its own, with the least scale.
  RoundLikeEntry(CacheFormat::kEntryFp4, entry);
  EXPECT_THAT((std::vector{entry[0], entry[1], entry[16], entry[32]}),
              ElementsAre(6.75F, -2.25F, 0x1p-10F, 0));
}

TEST(Reference, IndexKeysAreTransformedBeforeRounding) {
  std::vector<float> key(kIndexDim);
  key[0] = 3.6F * std::sqrt(128.0F);
  key[5] = 2.0F * std::sqrt(128.0F);
  RoundLikeEntry(CacheFormat::kIndexFp4, key);
  for (unsigned i = 0; i < kIndexDim; ++i) {
    EXPECT_EQ(key[i], std::popcount(i & 5) % 2 == 0 ? 6 : 1.5F) << i;  // From 5.6 and 1.6.
  }
}

Routing RouteLogits(Router router, const std::vector<float>& logits, int num_fused = 0) {
  const int32_t token = 1;
  router.gate.shape.rows = std::ssize(logits);
  const int groups = std::ssize(logits) + num_fused;
  return Route({.router = router, .experts = {.gate = {{.groups = groups}}}, .tokens = &token}, 0,
               logits);
}

TEST(Reference, ABiasChoosesGroupsAndExpertsButNotTheirWeights) {
  // The scores are 1/2, except 3/4 for expert 3. Group 0 has the best key, and group 1 the best
  // two.
  const std::vector<float> bias = {-1, -5, -2, -2.5F, -4, -4};
  const Routing routing = RouteLogits({.score = RouterScore::kSigmoid,
                                       .bias = bias.data(),
                                       .top_k = 2,
                                       .n_group = 3,
                                       .group_rank = GroupRank::kSumOfTwoBestKeys,
                                       .normalize = true,
                                       .scale = 2.5F},
                                      {0, 0, 0, std::log(3.0F), 0, 0}, 1);
  ASSERT_EQ(routing.count, 3);
  EXPECT_THAT(std::vector(routing.experts.begin(), routing.experts.begin() + 3),
              ElementsAre(2, 3, 6));
  EXPECT_THAT(std::vector(routing.weights.begin(), routing.weights.begin() + 3),
              Near({1, 1.5F, 1}));
}

TEST(Reference, TheLowerExpertWinsATie) {
  const Routing routing = RouteLogits({.top_k = 2}, {0, 0, std::log(5.0F), 0});
  EXPECT_THAT(std::vector(routing.experts.begin(), routing.experts.begin() + 2), ElementsAre(2, 0));
  EXPECT_THAT(std::vector(routing.weights.begin(), routing.weights.begin() + 2),
              Near({0.625F, 0.125F}));
}

TEST(Reference, AHashTableReplacesTheChoice) {
  const std::vector<int32_t> table = {0, 0, 2, 1};
  const Routing routing = RouteLogits(
      {.score = RouterScore::kSqrtSoftplus, .top_k = 2, .hash_table = table.data()}, {100, 25, 0});
  EXPECT_THAT(std::vector(routing.experts.begin(), routing.experts.begin() + 2), ElementsAre(2, 1));
  EXPECT_THAT(std::vector(routing.weights.begin(), routing.weights.begin() + 2),
              Near({std::sqrt(std::log(2.0F)), 5}));
}

TEST(Reference, HyperPostMovesSourceStreamsToDestinations) {
  std::vector<float> streams = {1, 2, 3, 4};
  std::vector<float> y = {10};
  std::vector<float> mix = {0, 0, 0, 2, /* M */ 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0};
  HyperConnect({.streams = View(streams), .mix = View(mix), .y = View(y)});
  EXPECT_THAT(streams, ElementsAre(4, 1, 2, 23));
}

// The share of each token in many draws from logits with probabilities 0.4, 0.3, 0.2 and 0.1.
std::vector<float> Frequencies(SlotSampling settings, std::vector<int32_t> counts = {0, 0, 0, 0}) {
  constexpr int kDraws = 10000;
  std::vector<float> logits = {std::log(4.0F), std::log(3.0F), std::log(2.0F), 0};
  std::vector<float> work(8);
  std::vector<float> frequencies(4);
  const int32_t slot = 0;
  for (int32_t position = 0; position < kDraws; ++position) {
    int32_t token = 0;
    SampleRow({.logits = View(logits),
               .slots = &slot,
               .positions = &position,
               .settings = &settings,
               .token_counts = Tensor::Dense(counts.data(), DType::kI32, 1, 4),
               .sampled = &token},
              0, work);
    frequencies[token] += 1.0F / kDraws;
  }
  return frequencies;
}

TEST(Reference, SamplesFollowTheDistributionThatTheCutsLeave) {
  // Four deviations of a share of 10,000 draws.
  const auto about = [](const std::vector<float>& shares) {
    return Pointwise(FloatNear(0.02F), shares);
  };
  EXPECT_THAT(Frequencies({}), about({1, 0, 0, 0}));
  EXPECT_THAT(Frequencies({.temperature = 1}), about({0.4F, 0.3F, 0.2F, 0.1F}));
  EXPECT_THAT(Frequencies({.temperature = 0.5F}), about({0.533F, 0.3F, 0.133F, 0.033F}));
  EXPECT_THAT(Frequencies({.temperature = 1, .top_p = 0.75F}), about({0.444F, 0.333F, 0.222F, 0}));
  EXPECT_THAT(Frequencies({.temperature = 1, .top_k = 3, .top_p = 0.75F}),
              about({0.571F, 0.429F, 0, 0}));
  EXPECT_THAT(Frequencies({.temperature = 1, .min_p = 0.6F}), about({0.571F, 0.429F, 0, 0}));
  // Token 0 was in the prompt, and token 1 was generated twice.
  const std::vector<int32_t> counts = {kSeenInPrompt, 2 * kSeenInOutput, 0, 0};
  EXPECT_THAT(Frequencies({.frequency_penalty = std::log(3.0F) / 2, .temperature = 1}, counts),
              about({0.5F, 0.125F, 0.25F, 0.125F}));
  EXPECT_THAT(Frequencies({.repetition_penalty = 2, .temperature = 1}, counts),
              about({0.297F, 0.257F, 0.297F, 0.149F}));
}

TEST(Reference, AcceptKeepsTheFirstSampleThatDiffersFromItsDraft) {
  std::vector<int32_t> lengths = {0, 10};
  std::vector<int32_t> pending(2 * kMaxDecodeRows);
  std::iota(pending.begin() + kMaxDecodeRows, pending.end(), 0);  // Token 0; drafts 1, 2, 3.
  std::vector<int32_t> counts(2 * 5);
  const std::vector<int32_t> sampled = {1, 4, 3, 0};
  const int32_t slot = 1;
  int32_t num_kept = 0;
  int32_t last_row = 0;
  Accept({1,
          &slot,
          4,
          sampled.data(),
          {lengths.data(), Tensor::Dense(pending.data(), DType::kI32, 2, kMaxDecodeRows)},
          Tensor::Dense(counts.data(), DType::kI32, 2, 5),
          &num_kept,
          &last_row});
  EXPECT_THAT((std::vector{num_kept, last_row, lengths[1], pending[kMaxDecodeRows]}),
              ElementsAre(2, 1, 12, 4));
  EXPECT_THAT(counts, ElementsAre(0, 0, 0, 0, 0, 0, kSeenInOutput, 0, 0, kSeenInOutput));
}

}  // namespace
}  // namespace hadal::reference
