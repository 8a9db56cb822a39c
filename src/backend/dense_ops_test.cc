#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/reference/dense.h"
#include "backend/testing/fixture.h"

namespace hadal {
namespace {

using enum WeightFormat;

constexpr std::array kAwkwardTokens = {0, 1, 2, 4, 7, 9, 17, 32, 33, 65, 130, 301};

std::vector<int> AwkwardTokens() { return {kAwkwardTokens.begin(), kAwkwardTokens.end()}; }

// Primes, so that no tile size hides a misplaced row.
constexpr int kDistinctRows = 37;
constexpr int kDistinctRowsAtRealShape = 7;

void ExpectScratchGrows(Rig& rig, size_t bytes, size_t& previous_bytes) {
  if (bytes < previous_bytes) {
    rig.Report("scratch", {fmt::format("{} bytes, but fewer rows take {}", bytes, previous_bytes)});
  }
  previous_bytes = bytes;
}

TEST(OpSuite, NamesTheRowsAndColumnsOfAFault) {
  const Values expected = {1, 1000, std::vector<float>(1000, 1)};
  Values actual = {4, 1000, std::vector<float>(4000, 1.001F)};
  EXPECT_EQ(CompareValues(actual, expected, kBf16Error).problem, "");
  EXPECT_NE(CompareValues(actual, expected, kF32Error).problem, "");
  actual.data[1007] = 1.1F;
  actual.data[2008] = std::nanf("");
  const std::string problem = CompareValues(actual, expected, kBf16Error).problem;
  EXPECT_NE(problem.find("1 not finite; bad rows 2 of 4 [ 1-2 ]; bad columns 2 of 1000 [ 7-8 ]"),
            std::string::npos)
      << problem;
}

TEST(OpSuite, ExcusesOnlyNearTiesInASelection) {
  const std::vector<std::vector<float>> scores = {{1, 3, 1.001F, 0.9F}};
  EXPECT_EQ(CompareSelection({1, 2, {0, 1}}, scores, {kBf16Error}).problem, "");
  EXPECT_NE(CompareSelection({1, 2, {1, 3}}, scores, {kBf16Error}).problem, "");
  EXPECT_NE(CompareSelection({1, 2, {2, 1}}, scores, {kBf16Error}).problem, "");
}

HADAL_OP_FAMILY(Linear);

struct ProjectionCase {
  MatrixShape shape;
  bool f32 = false;
  bool bias = false;
  bool accumulate = false;
};

struct LinearCase {
  std::vector<ProjectionCase> projections;
  bool norm = false;
  std::vector<int> token_counts = AwkwardTokens();
  int distinct_rows = kDistinctRows;

  std::string Description() const {
    std::string text = norm ? "norm" : "no norm";
    for (const auto& [shape, f32, bias, accumulate] : projections) {
      text += fmt::format(", {}{}{}{}", Describe(shape), f32 ? " to f32" : "",
                          bias ? " + bias" : "", accumulate ? " accumulated" : "");
    }
    return text;
  }

  void operator()(Rig& rig) const {
    rig.RepeatRowsAfter(distinct_rows);
    const int width = projections[0].shape.groups * projections[0].shape.cols;
    std::vector<Projection> outputs;
    outputs.reserve(projections.size());
    for (const auto& [shape, f32, bias, accumulate] : projections) {
      outputs.push_back({.weight = rig.RandomMatrix(shape),
                         .bias = bias ? rig.Floats(shape.groups * shape.rows, 0, 1) : nullptr,
                         .accumulate = accumulate});
    }
    LinearArgs args = {.norm = norm ? rig.RandomNorm(width) : Norm(), .projections = outputs};
    size_t scratch_bytes = 0;
    for (const int tokens : token_counts) {
      const int rows = rig.Rows(tokens);
      args.x = rig.Input(rows, width, {.deviation = norm ? 4.0F : 1.0F});
      for (size_t i = 0; i < outputs.size(); ++i) {
        const auto& [shape, f32, bias, accumulate] = projections[i];
        const TensorOptions options = {.f32 = f32,
                                       .layout = f32 && bias ? Layout::kUnaligned : Layout::kAny,
                                       .writable = true};
        outputs[i].out = accumulate ? rig.Input(rows, shape.groups * shape.rows, options)
                                    : rig.Output(rows, shape.groups * shape.rows, options);
      }
      ExpectScratchGrows(rig, rig.Run(fmt::format("{} tokens", tokens), [&] { rig->Linear(args); }),
                         scratch_bytes);
      for (size_t i = 0; i < outputs.size(); ++i) {
        // The normalised input, the scaled weight and the output are each rounded.
        rig.Expect(
            fmt::format("output {}", i), outputs[i].out,
            std::hypot(rig.Roundings(3), rig.InputError(projections[i].shape.format, tokens)));
      }
    }
  }
};

TEST_P(Linear, TakesEveryFormatAtAwkwardSizes) {
  for (const WeightFormat format : kWeightFormats) {
    const int narrow = format == kMxfp4 ? 96 : 72;
    for (const MatrixShape shape :
         {MatrixShape{format, 1, 576, 448}, {format, 1, 12, 256}, {format, 1, 130, narrow}}) {
      const LinearCase test = {.projections = {{.shape = shape, .f32 = shape.rows == 12}}};
      Check(test.Description(), test);
    }
  }
}

TEST_P(Linear, SumsLongRows) {
  for (const WeightFormat format : kWeightFormats) {
    const LinearCase test = {.projections = {{.shape = {format, 1, 136, 10944}}},
                             .token_counts = {1, 9, 33, 130}};
    Check(test.Description(), test);
  }
}

TEST_P(Linear, AddsBiasAndAccumulates) {
  for (const WeightFormat format : kWeightFormats) {
    const MatrixShape shape = {format, 1, 200, 384};
    const LinearCase test = {.projections = {{.shape = shape, .bias = true},
                                             {.shape = shape, .accumulate = true},
                                             {{format, 1, 37, 384}, true, true, true}},
                             .norm = true};
    Check(test.Description(), test);
  }
}

TEST_P(Linear, MixesFormatsOverOneInput) {
  LinearCase test = {.norm = true};
  for (int i = 0; i < kMaxProjections; ++i) {
    test.projections.push_back(
        {.shape = {kWeightFormats[i % kWeightFormats.size()], 1, 32 + 56 * i, 256}, .f32 = i > 4});
  }
  Check(test.Description(), test);
}

TEST_P(Linear, GivesEachGroupItsOwnColumns) {
  for (const WeightFormat format : kWeightFormats) {
    for (const MatrixShape shape : {MatrixShape{format, 2, 128, 1024}, {format, 3, 72, 160}}) {
      const LinearCase test = {.projections = {{.shape = shape, .bias = shape.groups == 3}},
                               .token_counts = {1, 7, 33, 130}};
      Check(test.Description(), test);
    }
  }
}

TEST_P(Linear, RealShapes) {
  const std::vector<std::vector<ProjectionCase>> layers = {
      {{{kBf16, 1, 3072, 2048}}, {{kBf16, 1, 576, 2048}}},           // V2-Lite q and kv_a
      {{{kFp8Block, 1, 1536, 7168}}, {{kFp8Block, 1, 576, 7168}}},   // V3 q_a and kv_a
      {{{kFp8Block, 1, 24576, 1536}}},                               // V3 q_b
      {{.shape = {kFp8Block, 1, 7168, 16384}, .accumulate = true}},  // V3 o
      {{{kFp8Block, 8, 1024, 4096}}},                                // V4-Flash wo_a
      // V4-Flash q_a, kv, a compressor and the indexer's weights
      {{{kFp8Block, 1, 1024, 4096}},
       {{kFp8Block, 1, 512, 4096}},
       {{kBf16, 1, 1024, 4096}, true},
       {{kBf16, 1, 64, 4096}, true}},
  };
  for (const auto& projections : layers) {
    const LinearCase test = {.projections = projections,
                             .norm = projections.size() > 1,
                             .token_counts = {1, 16, projections.size() > 1 ? 1030 : 130},
                             .distinct_rows = kDistinctRowsAtRealShape};
    Check(test.Description(), test);
  }
}

TEST_P(Linear, RealShapeOfTheVocabulary) {
  const LinearCase test = {.projections = {{.shape = {kBf16, 1, 129280, 1024}, .f32 = true}},
                           .norm = true,
                           .token_counts = {1, 34},
                           .distinct_rows = kDistinctRowsAtRealShape};
  Check(test.Description(), test);
}

// The weights themselves, transposed: the product with an identity matrix for each group.
Values FilledWeights(Rig& rig, const MatrixShape& shape, uint64_t seed, float deviation) {
  Values identity = {shape.cols, shape.groups * shape.cols};
  identity.data.resize(identity.rows * identity.cols);
  for (int col = 0; col < identity.cols; ++col)
    identity.data[col % shape.cols * identity.cols + col] = 1;
  const Projection projection = {rig.EmptyMatrix(shape),
                                 rig.Output(shape.cols, shape.groups * shape.rows, {.f32 = true})};
  rig->FillMatrix(projection.weight, seed, deviation);
  const LinearArgs args = {.x = rig.Input(identity), .projections = {&projection, 1}};
  rig.Run("identity", [&] { rig->Linear(args); });
  return rig.Read(projection.out);
}

TEST_P(Linear, FillMatrixGivesIndependentValuesOfTheDeviationAskedFor) {
  constexpr float kDeviation = 0.02F;
  for (const WeightFormat format : kWeightFormats) {
    const MatrixShape shape = {format, 2, 72, 160};
    Check(Describe(shape), [&](Rig& rig) {
      SCOPED_TRACE(rig->info().name + ", " + Describe(shape));
      const std::vector<float> values = FilledWeights(rig, shape, 1, kDeviation).data;
      const std::vector<float> reseeded = FilledWeights(rig, shape, 2, kDeviation).data;
      double mean = 0;
      double variance = 0;
      double across_groups = 0;
      double across_seeds = 0;
      for (size_t i = 0; i < values.size(); ++i) {
        const double share = values[i] / kDeviation / values.size();
        mean += share;
        variance += share * values[i] / kDeviation;
        across_groups += share * values[(i + shape.rows) % values.size()] / kDeviation;
        across_seeds += share * reseeded[i] / kDeviation;
      }
      // Means of 23,040 values stray by 0.007. MXFP4's scale may be the nearest power of two.
      EXPECT_NEAR(mean, 0, 0.05);
      EXPECT_NEAR(across_groups, 0, 0.05);
      EXPECT_NEAR(across_seeds, 0, 0.05);
      EXPECT_NEAR(std::log2(variance) / 2, 0, format == kMxfp4 ? 0.55 : 0.15);
    });
  }
}

HADAL_OP_FAMILY(FeedForward);

constexpr Router kGreedyRouter = {.top_k = 6};
constexpr Router kV2Router = {.top_k = 6, .n_group = 8, .topk_group = 3, .scale = 16};
constexpr Router kV3Router = {.score = RouterScore::kSigmoid,
                              .top_k = 8,
                              .n_group = 8,
                              .topk_group = 4,
                              .group_rank = GroupRank::kSumOfTwoBestKeys,
                              .normalize = true,
                              .scale = 2.5F};
constexpr Router kV4Router = {
    .score = RouterScore::kSqrtSoftplus, .top_k = 6, .normalize = true, .scale = 1.5F};

std::vector<int32_t> Sorted(std::vector<int32_t> ids) {
  std::ranges::sort(ids);
  return ids;
}

// Judges a row's choice of experts by the reference's arguments and logits.
class RoutingJudge {
 public:
  RoutingJudge(const FeedForwardArgs& args, float slack)
      : args_(args),
        logits_(reference::Multiply(reference::Normalized(args.norm, args.x).tensor(),
                                    args.router.gate)),
        slack_(slack) {}

  std::vector<int32_t> Choice(int row) const {
    row %= logits_.size();
    const reference::Routing routing = reference::Route(args_, row, logits_[row]);
    return {routing.experts.begin(), routing.experts.begin() + args_.router.top_k};
  }

  // Whether moving one logit by the slack changes the experts, or their order if only that differs.
  bool IsNearTie(int row, const std::vector<int32_t>& other) const {
    const std::vector<int32_t> choice = Choice(row);
    const bool same_experts = Sorted(choice) == Sorted(other);
    for (float& logit : logits_[row % logits_.size()]) {
      for (const float shift : {-slack_, slack_}) {
        const float original = std::exchange(logit, logit + shift);
        const std::vector<int32_t> moved = Choice(row);
        logit = original;
        if (same_experts ? moved != choice : Sorted(moved) != Sorted(choice)) return true;
      }
    }
    return false;
  }

 private:
  FeedForwardArgs args_;
  reference::Rows logits_;
  float slack_;
};

struct FeedForwardCase {
  int d = 256;
  WeightFormat format = kBf16;
  int n_routed_experts = 12;
  int num_fused = 0;
  int width = 128;
  Router router = {.top_k = 3};
  bool hash = false;
  WeightFormat shared_format = kBf16;
  int shared_width = 0;
  float swiglu_limit = 0;
  bool residual = false;  // Normalise, and add to the input in place.
  std::vector<int> token_counts = AwkwardTokens();
  int distinct_rows = kDistinctRows;
  int num_elsewhere = 0;

  std::string Description() const {
    return fmt::format(
        "experts {} ({} fused), shared {}, score {}, top {}, groups {} of {}{}, limit {}{}",
        Describe({format, num_groups(), width, d}), num_fused,
        Describe({shared_format, 1, shared_width, d}), static_cast<int>(router.score), router.top_k,
        router.topk_group, router.n_group, hash ? ", hash" : "", swiglu_limit,
        residual ? ", norm, in place" : "");
  }

  int num_groups() const { return n_routed_experts - num_elsewhere + num_fused; }

  // Scatters the held experts, and puts them out of order.
  std::vector<int32_t> ExpertGroups() const {
    std::vector<int32_t> groups(n_routed_experts, kElsewhere);
    for (int group = 0; group < n_routed_experts - num_elsewhere; ++group) {
      groups[(3 + 7 * group) % n_routed_experts] = group;
    }
    return groups;
  }

  Ffn NewFfn(Rig& rig, WeightFormat ffn_format, int groups, int ffn_width) const {
    if (groups == 0 || ffn_width == 0) return {};
    return {rig.RandomMatrix({ffn_format, groups, ffn_width, d}),
            rig.RandomMatrix({ffn_format, groups, ffn_width, d}),
            rig.RandomMatrix({ffn_format, groups, d, ffn_width}, 4)};
  }

  // Returns the rows whose experts differ for a good reason, since their outputs must differ too.
  std::vector<bool> CheckRouting(Rig& rig, const FeedForwardArgs& args, const Tensor& ids,
                                 const Tensor& counts) const {
    const FeedForwardArgs reference_args = rig.FromReference(args);
    std::vector<bool> excused(ids.rows);
    if (rig.is_reference() || n_routed_experts == 0) return excused;
    // Five deviations of the difference between two sums of two logits.
    const RoutingJudge judge(reference_args, 5 * rig.Roundings(8));
    const Values chosen = rig.Read(ids);
    Values tally = {1, n_routed_experts, std::vector<float>(n_routed_experts, 1)};
    int num_wrong = 0;
    std::string first_wrong;
    for (int row = 0; row < chosen.rows; ++row) {
      const std::vector<int32_t> actual(chosen[row].begin(), chosen[row].end());
      const std::vector<int32_t> expected = judge.Choice(row);
      for (const int32_t id : actual) ++tally.data[std::clamp(id, 0, n_routed_experts - 1)];
      if (actual == expected) continue;
      if (judge.IsNearTie(row, actual)) {
        excused[row] = Sorted(actual) != Sorted(expected);
      } else if (num_wrong++ == 0) {
        first_wrong = fmt::format("row {} has {}, expected {}", row, testing::PrintToString(actual),
                                  testing::PrintToString(expected));
      }
    }
    if (num_wrong > 0)
      rig.Report("expert_ids", {fmt::format("{} wrong; {}", num_wrong, first_wrong)});
    rig.Report("expert_counts", CompareValues(rig.Read(counts), tally, 0));
    return excused;
  }

  void operator()(Rig& rig) const {
    constexpr int kVocabulary = 50;
    rig.RepeatRowsAfter(distinct_rows);
    FeedForwardArgs args = {.norm = residual ? rig.RandomNorm(d) : Norm(),
                            .experts = NewFfn(rig, format, num_groups(), width),
                            .shared = NewFfn(rig, shared_format, 1, shared_width),
                            .swiglu_limit = swiglu_limit,
                            .accumulate = residual};
    if (n_routed_experts > 0) {
      args.router = router;
      args.router.gate = rig.RandomMatrix({format == kF32 ? kF32 : kBf16, 1, n_routed_experts, d});
      if (num_elsewhere > 0) args.expert_groups = rig.Upload(ExpertGroups());
      args.num_elsewhere = num_elsewhere;
      if (hash) {
        args.router.hash_table =
            rig.Upload(rig.random().Integers(kVocabulary * router.top_k, n_routed_experts));
      } else if (router.score != RouterScore::kSoftmax) {
        args.router.bias = rig.Floats(n_routed_experts, -1, 0.1F);  // Most keys are negative.
      }
    }
    size_t scratch_bytes = 0;
    for (const int tokens : token_counts) {
      const int rows = rig.Rows(tokens);
      std::vector<int32_t> token_ids(rows);
      for (int row = 0; row < rows; ++row) token_ids[row] = row % distinct_rows * 7 % kVocabulary;
      args.tokens = rig.Upload(token_ids);
      // The judge needs the input after the op, so the reference does not work in place.
      const Values x = rig.Read(rig.Input(rows, d));
      const Tensor kept_x = rig.Input(x);
      args.out = residual ? rig.Input(x, {.writable = true}) : rig.Output(rows, d);
      args.x = residual && !rig.is_reference() ? args.out : kept_x;
      const Tensor ids = rig.IntOutput(rows, router.top_k);
      const Tensor counts = rig.Ints(kMaxRoutedExperts, std::vector(kMaxRoutedExperts, 1));
      if (n_routed_experts > 0) {
        args.expert_ids = ids.Row<int32_t>(0);
        args.expert_counts = counts.Row<int32_t>(0);
      }
      ExpectScratchGrows(rig,
                         rig.Run(fmt::format("{} tokens", tokens), [&] { rig->FeedForward(args); }),
                         scratch_bytes);

      // An error of the input reaches the output through gate and up, 1.7 times as large, and the
      // hidden values add theirs. Weights, partial outputs and router logits may be rounded too.
      const double input_error =
          std::max(n_routed_experts > 0 ? rig.InputError(format, tokens) : 0,
                   shared_width > 0 ? rig.InputError(shared_format, tokens) : 0);
      rig.Expect("out", args.out, std::hypot(rig.Roundings(14), 2 * input_error),
                 CheckRouting(rig, args, ids, counts.Cols(0, n_routed_experts)));
    }
  }
};

TEST_P(FeedForward, RunsADenseLayerInEveryFormat) {
  for (const WeightFormat format : kWeightFormats) {
    const FeedForwardCase test = {.n_routed_experts = 0,
                                  .shared_format = format,
                                  .shared_width = format == kF16 ? 200 : 448,
                                  .residual = format != kF32};
    Check(test.Description(), test);
  }
}

TEST_P(FeedForward, RunsExpertsInEveryFormat) {
  for (const WeightFormat format : kWeightFormats) {
    for (const int width : {128, 96}) {
      const FeedForwardCase test = {
          .d = width == 128 ? 256 : 160, .format = format, .width = width};
      Check(test.Description(), test);
    }
  }
}

TEST_P(FeedForward, AddsSharedExpertsFusedOrNot) {
  for (const FeedForwardCase& test : std::vector<FeedForwardCase>{
           {.num_fused = 2, .residual = true},
           {.format = kFp8Block, .num_fused = 1, .router = {.top_k = 3, .scale = 2.5F}},
           {.format = kMxfp4, .num_fused = 1, .residual = true},
           {.shared_width = 256, .residual = true},
           {.format = kFp8Block, .shared_format = kFp8Block, .shared_width = 128},
           {.format = kMxfp4, .shared_width = 128},
           {.format = kMxfp4, .shared_format = kFp8Block, .shared_width = 128, .swiglu_limit = 1},
       }) {
    Check(test.Description(), test);
  }
}

TEST_P(FeedForward, LeavesOutExpertsThatAreElsewhere) {
  for (const FeedForwardCase& test : std::vector<FeedForwardCase>{
           {.num_elsewhere = 11},
           {.format = kFp8Block, .num_fused = 1, .residual = true, .num_elsewhere = 9},
           {.format = kMxfp4, .hash = true, .shared_width = 128, .num_elsewhere = 6},
       }) {
    Check(test.Description(), test);
  }
}

TEST_P(FeedForward, FollowsEveryRoutingRule) {
  constexpr Router kWidest = {
      .score = RouterScore::kSigmoid, .top_k = 15, .n_group = 32, .topk_group = 5};
  for (FeedForwardCase test : std::vector<FeedForwardCase>{
           {.n_routed_experts = 64, .router = kGreedyRouter},
           {.n_routed_experts = 160, .router = kV2Router},
           {.n_routed_experts = 256, .num_fused = 1, .router = kV3Router},
           {.n_routed_experts = 384, .router = kV4Router, .swiglu_limit = 1},
           {.n_routed_experts = 12, .router = kV4Router, .hash = true},
           {.n_routed_experts = kMaxRoutedExperts, .num_fused = 1, .router = kWidest},
       }) {
    test.d = 128;
    test.width = 32;
    test.token_counts = {1, 9, 65, 1100};
    test.distinct_rows = 211;
    Check(test.Description(), test);
  }
}

TEST_P(FeedForward, RealShapes) {
  Router v3_router = kV3Router;
  v3_router.n_group = 3;
  v3_router.topk_group = 2;
  for (FeedForwardCase test : std::vector<FeedForwardCase>{
           {.d = 2048, .n_routed_experts = 0, .shared_width = 10944},
           {.d = 2048, .num_fused = 2, .width = 1408, .router = kGreedyRouter},
           {.d = 7168, .format = kFp8Block, .num_fused = 1, .width = 2048, .router = v3_router},
           {.d = 4096,
            .format = kMxfp4,
            .width = 2048,
            .router = kV4Router,
            .shared_format = kFp8Block,
            .shared_width = 2048,
            .swiglu_limit = 2},
       }) {
    test.residual = test.format != kMxfp4;
    test.token_counts = {1, 8, test.d == 2048 ? 300 : 70};
    test.distinct_rows = 5;
    Check(test.Description(), test);
  }
}

HADAL_OP_FAMILY(HyperConnect);

// Every stage that a forward pass has.
void RunHyperConnections(Rig& rig, int d, int tokens) {
  struct Stage {
    const char* name;
    bool post;
    int fn_rows;
  };
  constexpr TensorOptions kStreamsOptions = {.layout = Layout::kContiguous, .writable = true};
  constexpr TensorOptions kMixOptions = {
      .f32 = true, .layout = Layout::kContiguous, .writable = true};
  rig.RepeatRowsAfter(kDistinctRows);
  const int rows = rig.Rows(tokens);
  for (const auto [name, post, fn_rows] : {Stage{"pre", false, 24},
                                           {"post and pre", true, 24},
                                           {"post", true, 0},
                                           {"post and head", true, 4},
                                           {"head", false, 4}}) {
    HyperConnectArgs args = {.streams = rig.Input(rows, kStreams * d, kStreamsOptions),
                             .mix = rig.Input(rows, kHyperMixWidth, kMixOptions)};
    if (post) args.y = rig.Input(rows, d, {.writable = true});
    if (fn_rows > 0) {
      args.fn_rows = fn_rows;
      args.fn = rig.Floats(fn_rows * kStreams * d, 0, 1 / std::sqrt(4.0F * d));
      args.base = rig.Floats(fn_rows, 0, 0.5F);
      args.scale = rig.Upload(std::vector{0.7F, 0.4F, 1.1F});
      args.hc_eps = 1e-6F;
      args.sinkhorn_iters = tokens % 2 == 0 ? 2 : 20;
      args.norm = rig.RandomNorm(d);
      args.out = post && fn_rows == 24 ? args.y : rig.Output(rows, d);
    }
    rig.Run(name, [&] { rig->HyperConnect(args); });
    // The streams are rounded once. That and a rounded `fn` move the coefficients, and the
    // collapsed streams are rounded before and after their norm.
    rig.Expect("streams", args.streams, post ? rig.Roundings(1) : 0);
    rig.Expect("mix", args.mix, fn_rows == 24 ? rig.Roundings(2) : 0);
    if (fn_rows > 0) rig.Expect("out", args.out, rig.Roundings(4));
  }
}

TEST_P(HyperConnect, TakesAwkwardSizes) {
  for (const int tokens : kAwkwardTokens) {
    const int d = tokens == 7 || tokens == 65 ? 448 : 256;
    Check(fmt::format("d {}, {} tokens", d, tokens),
          [&](Rig& rig) { RunHyperConnections(rig, d, tokens); });
  }
}

TEST_P(HyperConnect, RealShapes) {
  for (const auto& [d, tokens] :
       {std::pair{4096, 1}, {4096, 17}, {4096, 301}, {7168, 1}, {7168, 40}}) {
    Check(fmt::format("d {}, {} tokens", d, tokens),
          [d = d, tokens = tokens](Rig& rig) { RunHyperConnections(rig, d, tokens); });
  }
}

HADAL_OP_FAMILY(Rows);

TEST_P(Rows, EmbedCopiesEachTokensRow) {
  for (const WeightFormat format : {kBf16, kF16, kF32}) {
    const MatrixShape shape = {format, 1, 333, 456};
    Check(Describe(shape), [&](Rig& rig) {
      const Matrix table = rig.RandomMatrix(shape);
      for (const int tokens : kAwkwardTokens) {
        std::vector<int32_t> ids = rig.random().Integers(tokens, shape.rows);
        if (tokens > 0) ids.back() = shape.rows - 1;
        const EmbedArgs args = {table, rig.Upload(ids),
                                rig.Output(tokens, (tokens % 3 == 0 ? kStreams : 1) * shape.cols)};
        rig.Run("embed", [&] { rig->Embed(args); });
        rig.Expect("out", args.out, format == kBf16 ? 0 : rig.Roundings(1));
      }
    });
  }
}

TEST_P(Rows, RmsNormWorksInPlaceOrNot) {
  for (const int d : {8, 448, 7168}) {
    Check(fmt::format("d {}", d), [&](Rig& rig) {
      for (const int tokens : {0, 1, 7, 130}) {
        // The last input is so small that eps matters.
        const Tensor x =
            rig.Input(tokens, d, {.deviation = tokens == 130 ? 0x1p-10F : 8, .writable = true});
        const RmsNormArgs args = {x, rig.RandomNorm(d), tokens == 7 ? x : rig.Output(tokens, d)};
        rig.Run("norm", [&] { rig->RmsNorm(args); });
        rig.Expect("out", args.out, rig.Roundings(2));
      }
    });
  }
}

TEST_P(Rows, CopyRowsGathersAndScatters) {
  for (const int width : {1, 5, 448, 4099}) {
    Check(fmt::format("width {}", width), [&](Rig& rig) {
      for (int variant = 0; variant < 8; ++variant) {
        const TensorOptions options = {.f32 = variant >= 4,
                                       .layout = width == 448 ? Layout::kAny : Layout::kUnaligned,
                                       .writable = true};
        const CopyRowsArgs args = {
            .x = rig.Input(40, width, options),
            .out = rig.Input(50, width, options),
            .count = variant == 0 ? 0 : 33,
            .x_rows = (variant & 1) != 0 ? rig.Upload(rig.random().Integers(33, 40)) : nullptr,
            .out_rows = (variant & 2) != 0 ? rig.Upload(rig.random().Permutation(50)) : nullptr};
        rig.Run(fmt::format("variant {}", variant), [&] { rig->CopyRows(args); });
        rig.Expect("out", args.out, 0);
      }
      const CopyRowsArgs args = {rig.Ints(width, rig.random().Integers(9 * width, 1000)),
                                 rig.IntOutput(9, width, Layout::kUnaligned), 9};
      rig.Run("integers", [&] { rig->CopyRows(args); });
      rig.Expect("out", args.out, 0);
    });
  }
}

TEST_P(Rows, AddBlocksSumsAndSpreads) {
  for (const int width : {8, 448, 4096}) {
    Check(fmt::format("width {}", width), [&](Rig& rig) {
      for (const int tokens : {0, 1, 33}) {
        for (const AddBlocksArgs& args : std::vector<AddBlocksArgs>{
                 {rig.Input(tokens, width), rig.Input(tokens, 4 * width, {.writable = true}),
                  width},
                 {rig.Input(tokens, 4 * width), rig.Output(tokens, width), width, 0.25F, 0},
                 {rig.Input(tokens, 2 * width), rig.Input(tokens, 3 * width, {.writable = true}),
                  width, -2, 0.5F}}) {
          rig.Run(fmt::format("keep {}", args.keep), [&] { rig->AddBlocks(args); });
          rig.Expect("out", args.out, rig.Roundings(1));
        }
      }
    });
  }
}

TEST_P(Rows, AGraphRunsOnlyWhenLaunchedAndSeesNewData) {
  Check("out += x, then x = 0", [](Rig& rig) {
    const TensorOptions options = {.layout = Layout::kContiguous, .writable = true};
    const Tensor next_x = rig.Input(3, 64, options);
    const AddBlocksArgs args = {rig.Input(3, 64, options), rig.Input(3, 64, options), 64};
    const size_t bytes = 3 * 64 * ElementBytes(next_x.dtype);
    const std::unique_ptr<Graph> graph = rig->Capture([&] {
      rig->AddBlocks(args);
      rig->Zero(args.x.data, bytes);
    });
    rig.Expect("before", args.out, 0);
    graph->Launch();
    graph->Launch();
    rig->Copy(args.x.data, next_x.data, bytes);
    graph->Launch();
    const std::unique_ptr<Event> event = rig->CreateEvent();
    event->Record();
    event->Wait();
    rig.Expect("out", args.out, rig.Roundings(2));
    rig.Expect("x", args.x, 0);
  });
}

}  // namespace
}  // namespace hadal
