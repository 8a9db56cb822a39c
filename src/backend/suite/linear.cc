// Checks of Linear, and of FillMatrix through it.
#include <cmath>

#include "backend/suite/suite.h"
#include "checkpoint/block_formats.h"

namespace hadal::suite {
namespace {

using enum WeightFormat;

constexpr int kDistinctRowsAtRealShape = 7;

struct ProjectionCase {
  MatrixShape shape;
  bool f32 = false;
  bool bias = false;
  bool accumulate = false;
};

struct LinearCase {
  std::vector<ProjectionCase> projections;
  bool norm = false;
  std::vector<int> token_counts = {kAwkwardTokens.begin(), kAwkwardTokens.end()};
  int distinct_rows = kDistinctRows;
  float input_scale = 1;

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
    for (const int tokens : token_counts) {
      const int rows = rig.Rows(tokens);
      args.x = rig.Input(rows, width, {.deviation = (norm ? 4.0F : 1.0F) * input_scale});
      for (size_t i = 0; i < outputs.size(); ++i) {
        const auto& [shape, f32, bias, accumulate] = projections[i];
        const TensorOptions options = {.f32 = f32,
                                       .layout = f32 && bias ? Layout::kUnaligned : Layout::kAny,
                                       .writable = true};
        outputs[i].out = accumulate ? rig.Input(rows, shape.groups * shape.rows, options)
                                    : rig.Output(rows, shape.groups * shape.rows, options);
      }
      rig.ExpectScratchGrows(rig.Run(fmt::format("{} tokens", tokens), [&] { rig->Linear(args); }));
      for (size_t i = 0; i < outputs.size(); ++i) {
        // The normalised input, the scaled weight and the output are each rounded.
        rig.Expect(
            fmt::format("output {}", i), outputs[i].out,
            std::hypot(rig.Roundings(3), rig.InputError(projections[i].shape.format, tokens)));
      }
    }
  }
};

void TakesEveryFormatAtAwkwardSizes(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    const int narrow = format == kMxfp4 ? 96 : 72;
    for (const MatrixShape shape :
         {MatrixShape{format, 1, 576, 448}, {format, 1, 12, 256}, {format, 1, 130, narrow}}) {
      const LinearCase test = {.projections = {{.shape = shape, .f32 = shape.rows == 12}}};
      checker.Check(test.Description(), test);
    }
  }
}

// The rows end inside a strip, and in the small blocks the columns end inside a unit.
void TakesEveryBlockFormat(Checker& checker) {
  for (const WeightFormat format : blocks::kFormats) {
    const int cols = RoundUp(1184, TraitsOf(format).col_multiple);
    const LinearCase tiled = {
        .projections = {{.shape = {format, 1, 136, RoundUp(416, TraitsOf(format).col_multiple)}}},
        .token_counts = {70}};
    checker.Check(tiled.Description(), tiled);
    const LinearCase test = {.projections = {{.shape = {format, 1, 72, cols}}},
                             .norm = true,
                             .token_counts = {1, 5, 9, 33}};
    checker.Check(test.Description(), test);
  }
}

void MixesBlockFormatsWithOthers(Checker& checker) {
  for (const LinearCase& test : std::vector<LinearCase>{
           {.projections = {{.shape = {kIq1M, 1, 40, 256}, .bias = true},
                            {.shape = {kBf16, 1, 24, 256}, .f32 = true},
                            {.shape = {kIq3Xxs, 1, 130, 256}, .accumulate = true},
                            {.shape = {kMxfp4, 1, 64, 256}},
                            {.shape = {kFp8Block, 1, 8, 256}}},
            .norm = true},
           {.projections = {{.shape = {kQ8Zero, 3, 72, 160}}}, .token_counts = {1, 7, 130}},
           {.projections = {{.shape = {kNvfp4, 2, 128, 1024}}}, .token_counts = {1, 7, 130}},
           // A warp's ring goes round several times.
           {.projections = {{.shape = {kIq2Xxs, 1, 40, 20480}},
                            {.shape = {kQ3K, 1, 16, 20480}},
                            {.shape = {kQ6K, 1, 16, 20480}}},
            .token_counts = {1, 9, 33}}}) {
    checker.Check(test.Description(), test);
  }
}

void SumsLongRows(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    const LinearCase test = {.projections = {{.shape = {format, 1, 136, 10944}}},
                             .token_counts = {1, 9, 33, 130}};
    checker.Check(test.Description(), test);
  }
}

// Some kernels multiply FP8 weights in F16, whose range is far less than BF16's.
void TakesInputsBeyondTheRangeOfF16(Checker& checker) {
  for (const WeightFormat format : {kFp8Block, kFp8SmallBlock}) {
    for (const float scale : {0x1p-40F, 0x1p40F}) {
      const LinearCase test = {.projections = {{.shape = {format, 1, 72, 4448}}},
                               .token_counts = {1, 2, 3, 4},
                               .input_scale = scale};
      checker.Check(fmt::format("{}, times {}", test.Description(), scale), test);
    }
  }
}

void AddsBiasAndAccumulates(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    const MatrixShape shape = {format, 1, 200, 384};
    const LinearCase test = {.projections = {{.shape = shape, .bias = true},
                                             {.shape = shape, .accumulate = true},
                                             {{format, 1, 37, 384}, true, true, true}},
                             .norm = true};
    checker.Check(test.Description(), test);
  }
}

void MixesFormatsOverOneInput(Checker& checker) {
  LinearCase test = {.norm = true};
  for (int i = 0; i < kMaxProjections; ++i) {
    test.projections.push_back(
        {.shape = {kWeightFormats[i % kWeightFormats.size()], 1, 32 + 56 * i, 256}, .f32 = i > 4});
  }
  checker.Check(test.Description(), test);
}

void GivesEachGroupItsOwnColumns(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    for (const MatrixShape shape : {MatrixShape{format, 2, 128, 1024}, {format, 3, 72, 160}}) {
      const LinearCase test = {.projections = {{.shape = shape, .bias = shape.groups == 3}},
                               .token_counts = {1, 7, 33, 130}};
      checker.Check(test.Description(), test);
    }
  }
}

void LinearRealShapes(Checker& checker) {
  const std::vector<std::vector<ProjectionCase>> layers = {
      {{{kBf16, 1, 3072, 2048}}, {{kBf16, 1, 576, 2048}}},           // V2-Lite q and kv_a
      {{{kFp8Block, 1, 1536, 7168}}, {{kFp8Block, 1, 576, 7168}}},   // V3 q_a and kv_a
      {{{kFp8Block, 1, 24576, 1536}}},                               // V3 q_b
      {{.shape = {kFp8Block, 1, 7168, 16384}, .accumulate = true}},  // V3 o
      {{{kFp8Block, 8, 1024, 4096}}},                                // V4-Flash wo_a
      {{{kFp8SmallBlock, 1, 5120, 8192}}},                           // V4.1 wo_b
      {{{kQ8Zero, 8, 1024, 4096}}},
      {{{kQ6K, 1, 4096, 8192}}},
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
    checker.Check(test.Description(), test);
  }
  // One tile of tokens. Pairs of blocks share out its columns, or a block takes several short
  // tiles.
  for (const MatrixShape shape : {MatrixShape{kFp8Block, 1, 2056, 2176},
                                  {kFp8Block, 1, 4008, 2176},
                                  {kFp8Block, 1, 7000, 2176},
                                  {kFp8Block, 1, 32520, 384}}) {
    const LinearCase test = {.projections = {{.shape = shape, .accumulate = true}},
                             .token_counts = {33, 64, 65, 128},
                             .distinct_rows = kDistinctRowsAtRealShape};
    checker.Check(test.Description(), test);
  }
  // The widest tiles, in an odd number and with ragged edges.
  for (const WeightFormat format : {kFp8Block, kMxfp4, kQ8Zero}) {
    const LinearCase test = {.projections = {{.shape = {format, 1, 7176, 384}, .accumulate = true},
                                             {.shape = {format, 1, 7176, 384}}},
                             .token_counts = {5, 7, 31, 1100},
                             .distinct_rows = kDistinctRowsAtRealShape};
    checker.Check(test.Description(), test);
    const LinearCase groups = {.projections = {{.shape = {format, 7, 960, 256}}},
                               .token_counts = {1100},
                               .distinct_rows = kDistinctRowsAtRealShape};
    checker.Check(groups.Description(), groups);
  }
}

void LinearRealShapeOfTheVocabulary(Checker& checker) {
  const LinearCase test = {.projections = {{.shape = {kBf16, 1, 129280, 1024}, .f32 = true}},
                           .norm = true,
                           .token_counts = {1, 34},
                           .distinct_rows = kDistinctRowsAtRealShape};
  checker.Check(test.Description(), test);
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

void FillMatrixGivesIndependentValuesOfTheDeviationAskedFor(Checker& checker) {
  constexpr float kDeviation = 0.02F;
  std::vector formats(kWeightFormats.begin(), kWeightFormats.end());
  formats.insert(formats.end(), {kQ8Zero, kQ2K, kIq2Xxs, kNvfp4});
  for (const WeightFormat format : formats) {
    const MatrixShape shape = {format, 2, 72, RoundUp(160, TraitsOf(format).col_multiple)};
    checker.Check(Describe(shape), [&](Rig& rig) {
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
      const auto expect_within = [&](const char* name, double value, double limit) {
        rig.Require(std::fabs(value) <= limit, fmt::format("{} is {:.3f}", name, value));
      };
      expect_within("the mean", mean, 0.05);
      expect_within("the correlation across groups", across_groups, 0.05);
      expect_within("the correlation across seeds", across_seeds, 0.05);
      expect_within("log2 of the deviation", std::log2(variance) / 2,
                    format == kMxfp4 ? 0.55 : 0.15);
    });
  }
}

}  // namespace

std::vector<OpCheck> LinearChecks() {
  return {
      {"Linear", "TakesEveryFormatAtAwkwardSizes", TakesEveryFormatAtAwkwardSizes},
      {"Linear", "TakesEveryBlockFormat", TakesEveryBlockFormat},
      {"Linear", "MixesBlockFormatsWithOthers", MixesBlockFormatsWithOthers},
      {"Linear", "SumsLongRows", SumsLongRows},
      {"Linear", "TakesInputsBeyondTheRangeOfF16", TakesInputsBeyondTheRangeOfF16},
      {"Linear", "AddsBiasAndAccumulates", AddsBiasAndAccumulates},
      {"Linear", "MixesFormatsOverOneInput", MixesFormatsOverOneInput},
      {"Linear", "GivesEachGroupItsOwnColumns", GivesEachGroupItsOwnColumns},
      {"Linear", "RealShapes", LinearRealShapes},
      {"Linear", "RealShapeOfTheVocabulary", LinearRealShapeOfTheVocabulary},
      {"Linear", "FillMatrixGivesIndependentValuesOfTheDeviationAskedFor",
       FillMatrixGivesIndependentValuesOfTheDeviationAskedFor},
  };
}

}  // namespace hadal::suite
