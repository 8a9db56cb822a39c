// Checks of the ops that treat each row by itself.
#include <cmath>
#include <utility>

#include "backend/suite/suite.h"

namespace hadal::suite {
namespace {

using enum WeightFormat;

// Every stage that a forward pass has.
void RunHyperConnections(Rig& rig, int d, int tokens) {
  struct Stage {
    const char* name;
    bool post;
    int fn_rows;
    PreWeights pre_weights = PreWeights::kOwn;
  };
  constexpr TensorOptions kStreamsOptions = {.layout = Layout::kContiguous, .writable = true};
  constexpr TensorOptions kMixOptions = {
      .f32 = true, .layout = Layout::kContiguous, .writable = true};
  rig.RepeatRowsAfter(kDistinctRows);
  const int rows = rig.Rows(tokens);
  for (const auto [name, post, fn_rows, pre_weights] :
       {Stage{"pre", false, 24},
        {"post and pre", true, 24},
        {"post", true, 0},
        {"post and head", true, 4},
        {"head", false, 4},
        {"first delayed pre", false, 24, PreWeights::kFirstStream},
        {"post and delayed pre", true, 24, PreWeights::kCarried},
        {"post and delayed head", true, 0, PreWeights::kCarried},
        {"delayed head", false, 0, PreWeights::kCarried}}) {
    HyperConnectArgs args = {.streams = rig.Input(rows, kStreams * d, kStreamsOptions),
                             .mix = rig.Input(rows, kHyperMixWidth, kMixOptions),
                             .pre_weights = pre_weights};
    if (pre_weights != PreWeights::kOwn) args.carried = rig.Input(rows, kStreams, kMixOptions);
    if (post) args.y = rig.Input(rows, d, {.writable = true});
    if (fn_rows > 0) {
      args.fn_rows = fn_rows;
      args.fn = rig.Floats(fn_rows * kStreams * d, 0, 1 / std::sqrt(4.0F * d));
      args.base = rig.Floats(fn_rows, 0, 0.5F);
      args.scale = rig.Upload(std::vector{0.7F, 0.4F, 1.1F});
      args.hc_eps = 1e-6F;
      args.sinkhorn_iters = tokens % 2 == 0 ? 2 : 20;
    }
    if (args.collapses()) {
      args.norm = rig.RandomNorm(d);
      args.normalizes = post || fn_rows == 24;
      args.out = post && fn_rows == 24 ? args.y : rig.Output(rows, d);
    }
    rig.Run(name, [&] { rig->HyperConnect(args); });
    // The streams are rounded once. That and a rounded `fn` move the coefficients, and the
    // collapsed streams are rounded before and after their norm.
    rig.Expect("streams", args.streams, post ? rig.Roundings(1) : 0);
    rig.Expect("mix", args.mix, fn_rows == 24 ? rig.Roundings(2) : 0);
    if (args.collapses()) rig.Expect("out", args.out, rig.Roundings(4));
    if (!args.carried.absent())
      rig.Expect("carried", args.carried, fn_rows > 0 ? rig.Roundings(2) : 0);
  }
}

void TakesAwkwardSizes(Checker& checker) {
  for (const int tokens : kAwkwardTokens) {
    const int d = tokens == 7 || tokens == 65 ? 448 : 256;
    checker.Check(fmt::format("d {}, {} tokens", d, tokens),
                  [&](Rig& rig) { RunHyperConnections(rig, d, tokens); });
  }
}

void TakesManyTokens(Checker& checker) {
  checker.Check("d 264, 777 tokens", [](Rig& rig) { RunHyperConnections(rig, 264, 777); });
}

void HyperConnectRealShapes(Checker& checker) {
  for (const auto& [d, tokens] : {std::pair{4096, 1},
                                  {4096, 17},
                                  {4096, 801},
                                  {5120, 6},
                                  {5120, 776},
                                  {7168, 1},
                                  {7168, 40}}) {
    checker.Check(fmt::format("d {}, {} tokens", d, tokens),
                  [d = d, tokens = tokens](Rig& rig) { RunHyperConnections(rig, d, tokens); });
  }
}

void EmbedCopiesEachTokensRow(Checker& checker) {
  for (const WeightFormat format : {kBf16, kF16, kF32, WeightFormat::kQ8Zero, WeightFormat::kQ4K,
                                    WeightFormat::kIq3S, WeightFormat::kMxfp4Blocks}) {
    const MatrixShape shape = {format, 1, 333, RoundUp(456, TraitsOf(format).col_multiple)};
    checker.Check(Describe(shape), [&](Rig& rig) {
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

void RmsNormWorksInPlaceOrNot(Checker& checker) {
  for (const int d : {8, 448, 7168}) {
    checker.Check(fmt::format("d {}", d), [&](Rig& rig) {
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

void CopyRowsGathersAndScatters(Checker& checker) {
  for (const int width : {1, 5, 448, 4099}) {
    checker.Check(fmt::format("width {}", width), [&](Rig& rig) {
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

void AddBlocksSumsAndSpreads(Checker& checker) {
  for (const int width : {8, 448, 4096}) {
    checker.Check(fmt::format("width {}", width), [&](Rig& rig) {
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

void AGraphRunsOnlyWhenLaunchedAndSeesNewData(Checker& checker) {
  checker.Check("out += x, then x = 0", [](Rig& rig) {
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

std::vector<OpCheck> RowChecks() {
  return {
      {"HyperConnect", "TakesAwkwardSizes", TakesAwkwardSizes},
      {"HyperConnect", "TakesManyTokens", TakesManyTokens},
      {"HyperConnect", "RealShapes", HyperConnectRealShapes},
      {"Rows", "EmbedCopiesEachTokensRow", EmbedCopiesEachTokensRow},
      {"Rows", "RmsNormWorksInPlaceOrNot", RmsNormWorksInPlaceOrNot},
      {"Rows", "CopyRowsGathersAndScatters", CopyRowsGathersAndScatters},
      {"Rows", "AddBlocksSumsAndSpreads", AddBlocksSumsAndSpreads},
      {"Rows", "AGraphRunsOnlyWhenLaunchedAndSeesNewData",
       AGraphRunsOnlyWhenLaunchedAndSeesNewData},
  };
}

}  // namespace hadal::suite
