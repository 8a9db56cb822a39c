// Checks of the vision tower's ops, and of the rows of an image in the backbone.
#include <cmath>

#include "backend/suite/suite.h"
#include "backend/vision_ops.h"

namespace hadal::suite {
namespace {

struct PatchGrid {
  int across;
  int down;

  int count() const { return across * down; }
  std::string Description() const { return fmt::format("{} x {} patches", across, down); }
};

void CheckPatchEmbedding(Checker& checker, PatchGrid grid, int size, int width) {
  checker.Check(fmt::format("patches of {}, width {}", size, width), [&](Rig& rig) {
    const int values = 3 * size * size;
    const std::vector<int32_t> bytes = rig.random().Integers(grid.count() * values, 256);
    const EmbedPatchesArgs args = {
        .pixels = rig.Upload(std::vector<uint8_t>(bytes.begin(), bytes.end())),
        .across = grid.across,
        .patch_size = size,
        .weight = rig.Floats(width * values, 0, 1 / std::sqrt(static_cast<float>(values))),
        .bias = rig.Floats(width, 0, 0.5F),
        .out = rig.Output(grid.count(), width)};
    rig.Run(grid.Description(), [&] { rig->vision().EmbedPatches(args); });
    rig.Expect("out", args.out, rig.Roundings(2));  // The weights, and the result.
  });
}

void EmbedsPatchesOfAnySize(Checker& checker) {
  CheckPatchEmbedding(checker, {1, 1}, 1, 8);
  CheckPatchEmbedding(checker, {13, 11}, 14, 136);
  CheckPatchEmbedding(checker, {3, 6}, 5, 72);
  CheckPatchEmbedding(checker, {2, 1}, kMaxPatchSize, 16);
}

void CheckPatchAttention(Checker& checker, PatchGrid grid, int heads, int head_dim) {
  checker.Check(fmt::format("{} heads of {}", heads, head_dim), [&](Rig& rig) {
    const PatchAttentionArgs args = {
        .qkv = rig.Input(grid.count(), 3 * heads * head_dim, {.writable = true}),
        .across = grid.across,
        .head_dim = head_dim,
        .frequencies = rig.Floats(head_dim / 4, 0, 1),
        .out = rig.Output(grid.count(), heads * head_dim)};
    rig.Run(grid.Description(), [&] { rig->vision().PatchAttention(args); });
    // Queries and keys are rounded after their rotation, and so are the weights and the result.
    rig.Expect("out", args.out, rig.Roundings(6));
  });
}

void LetsEachPatchSeeAll(Checker& checker) {
  CheckPatchAttention(checker, {1, 1}, 2, 64);
  CheckPatchAttention(checker, {8, 8}, 1, kMaxPatchHeadDim);
  CheckPatchAttention(checker, {97, 1}, 9, 64);
  CheckPatchAttention(checker, {13, 17}, 3, 24);
  CheckPatchAttention(checker, {1, 129}, 2, 80);
}

void GathersCellsPastTheEdge(Checker& checker) {
  for (const int side : {1, 3}) {
    checker.Check(fmt::format("cells of {}", side), [&](Rig& rig) {
      for (const PatchGrid grid : {PatchGrid{1, 1}, {6, 3}, {7, 5}}) {
        const int cells = CeilDiv(grid.across, side) * CeilDiv(grid.down, side);
        const GatherCellsArgs args = {rig.Input(grid.count(), 40), grid.across, side,
                                      rig.Output(cells, 40 * side * side)};
        rig.Run(grid.Description(), [&] { rig->vision().GatherCells(args); });
        rig.Expect("out", args.out, 0);
      }
    });
  }
}

void GeluWorksInPlace(Checker& checker) {
  for (const int d : {8, 5120}) {
    checker.Check(fmt::format("d {}", d), [&](Rig& rig) {
      const Tensor x = rig.Input(5, d, {.deviation = 2, .writable = true});
      rig.Run("gelu", [&] { rig->vision().Gelu(x); });
      rig.Expect("x", x, rig.Roundings(1));
    });
  }
}

// Each bias is so large for two experts that it alone decides.
void KeepsAndRoutesTheRowsOfAnImage(Checker& checker) {
  constexpr int kD = 128;
  constexpr int kExperts = 70;
  checker.Check("an image among text", [&](Rig& rig) {
    const auto bias_for = [&](int first, int second) {
      std::vector<float> bias(kExperts);
      bias[first] = bias[second] = 100;
      return rig.Upload(bias);
    };
    const auto matrix = [&](int groups, int rows, int cols) {
      return rig.RandomMatrix({WeightFormat::kBf16, groups, rows, cols});
    };
    const Matrix table = matrix(1, 20, kD);
    FeedForwardArgs args = {
        .router = {matrix(1, kExperts, kD), RouterScore::kSigmoid, bias_for(3, 40), 2},
        .experts = {matrix(kExperts, 32, kD), matrix(kExperts, 32, kD), matrix(kExperts, kD, 32)},
        .image_bias = bias_for(5, 69)};
    for (const int tokens : {1, 19}) {
      std::vector<int32_t> ids = rig.random().Integers(tokens, 20);
      for (int row = 0; row < tokens; row += 3) ids[row] = kImageToken;
      args.tokens = rig.Upload(ids);
      args.x = rig.Input(tokens, kD, {.writable = true});
      rig.Run("embed", [&] { rig->Embed({table, args.tokens, args.x}); });
      rig.Expect("embedded", args.x, 0);
      args.x = rig.Input(tokens, kD);
      args.out = rig.Output(tokens, kD);
      rig.Run("experts", [&] { rig->FeedForward(args); });
      rig.Expect("out", args.out, rig.Roundings(14));  // As in feed_forward.cc.
    }
  });
}

void VisionRealShapes(Checker& checker) {
  CheckPatchEmbedding(checker, {39, 39}, 14, 1024);
  CheckPatchAttention(checker, {39, 21}, 16, 64);
}

}  // namespace

std::vector<OpCheck> VisionChecks() {
  return {
      {"Vision", "EmbedsPatchesOfAnySize", EmbedsPatchesOfAnySize},
      {"Vision", "LetsEachPatchSeeAll", LetsEachPatchSeeAll},
      {"Vision", "GathersCellsPastTheEdge", GathersCellsPastTheEdge},
      {"Vision", "GeluWorksInPlace", GeluWorksInPlace},
      {"Vision", "KeepsAndRoutesTheRowsOfAnImage", KeepsAndRoutesTheRowsOfAnImage},
      {"Vision", "RealShapes", VisionRealShapes},
  };
}

}  // namespace hadal::suite
