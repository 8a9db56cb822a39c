// Checks of FeedForward and its routing.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <thread>

#include "backend/experts/expert_file.h"
#include "backend/suite/routing_judge.h"
#include "backend/suite/suite.h"
#include "checkpoint/block_formats.h"

namespace hadal::suite {
namespace {

using enum WeightFormat;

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

struct FeedForwardCase {
  int d = 256;
  WeightFormat format = kBf16;
  WeightFormat up_format = format;
  WeightFormat down_format = format;
  int n_routed_experts = 12;
  int num_fused = 0;
  int width = 128;
  Router router = {.top_k = 3};
  bool hash = false;
  WeightFormat shared_format = kBf16;
  int shared_width = 0;
  float swiglu_limit = 0;
  bool residual = false;  // Normalise, and add to the input in place.
  std::vector<int> token_counts = {kAwkwardTokens.begin(), kAwkwardTokens.end()};
  int distinct_rows = kDistinctRows;
  int num_elsewhere = 0;
  int num_on_host = 0;  // With any, or any on the disk, the subject has the experts in a store.
  int num_on_disk = 0;
  PlacementOptions placement = {.swap_interval = 0};
  bool overflows = false;  // The host has too few slots for a layer.

  std::string Description() const {
    return fmt::format(
        "experts {}, {} and {} ({} fused), shared {}, score {}, top {}, groups {} of {}{}, limit "
        "{}{}{}",
        Describe({format, num_groups(), width, d}), TraitsOf(up_format).name,
        TraitsOf(down_format).name, num_fused, Describe({shared_format, 1, shared_width, d}),
        static_cast<int>(router.score), router.top_k, router.topk_group, router.n_group,
        hash ? ", hash" : "", swiglu_limit, residual ? ", norm, in place" : "",
        stored() ? fmt::format(", {} on the host, {} on the disk, workers {}{}", num_on_host,
                               num_on_disk, static_cast<int>(placement.workers),
                               overflows ? ", overflow" : "")
                 : "");
  }

  std::array<WeightFormat, 3> formats() const { return {format, up_format, down_format}; }
  bool stored() const { return num_on_host + num_on_disk > 0; }
  int num_groups() const { return n_routed_experts - num_elsewhere + num_fused; }

  // Scatters the held experts, and puts them out of order.
  std::vector<int32_t> ExpertGroups() const {
    std::vector<int32_t> groups(n_routed_experts, kElsewhere);
    for (int group = 0; group < n_routed_experts - num_elsewhere; ++group) {
      groups[(3 + 7 * group) % n_routed_experts] = group;
    }
    return groups;
  }

  Ffn NewFfn(Rig& rig, const std::array<WeightFormat, 3>& formats, int groups,
             int ffn_width) const {
    if (groups == 0 || ffn_width == 0) return {};
    return {rig.RandomMatrix({formats[0], groups, ffn_width, d}),
            rig.RandomMatrix({formats[1], groups, ffn_width, d}),
            rig.RandomMatrix({formats[2], groups, d, ffn_width}, 4)};
  }

  // Draws the same weights as NewFfn, and writes them to a file. The store has them as two layers,
  // so that one can push out the other.
  ExpertStoreSpec NewStoredExperts(Rig& rig, experts::ExpertFile& file) const {
    StoredLayer layer = {.sources = std::vector<std::array<FileMatrix, 3>>(num_groups())};
    for (size_t part = 0; part < kFfnMembers.size(); ++part) {
      const bool down = kFfnMembers[part] == &Ffn::down;
      const MatrixShape shape = {formats()[part], num_groups(), down ? d : width, down ? width : d};
      const RandomWeights weights(shape, (down ? 4 : 1) / std::sqrt(static_cast<float>(shape.cols)),
                                  rig.random());
      (layer.experts.*kFfnMembers[part]).shape = shape;
      for (int group = 0; group < num_groups(); ++group) {
        layer.sources[group][part] = file.Append(weights.Group(group));
      }
    }
    layer.expert_bytes = ExpertSlotBytes(
        layer.experts, [&](const MatrixShape& shape) { return rig->MatrixBytes(shape); });
    ExpertStoreSpec spec = {.layers = {layer, layer},
                            .files = {file.Finish()},
                            .placement = placement,
                            .num_threads = 3,
                            .max_tokens = std::ranges::max(token_counts)};
    const int64_t both_bytes = 2 * layer.expert_bytes;
    spec.tiers = PlanTiers(spec.layers,
                           {.device_bytes = (num_groups() - num_on_host - num_on_disk) * both_bytes,
                            .host_bytes = num_on_host * both_bytes,
                            .may_use_disk = num_on_disk > 0});
    spec.tiers.staging_bytes = kStagingSections * both_bytes;
    if (overflows) {
      spec.tiers.overflow_bytes = num_groups() * layer.expert_bytes;
      spec.tiers.sizes.front().host = 6;
      spec.tiers.sizes.front().loose = 2;
    }
    return spec;
  }

  // A case must have taken the paths that it is there for.
  void CheckPathsTaken(const Rig& rig, const ExpertStats& stats) const {
    if (num_on_disk > 0 && stats.disk_hits == 0) rig.Report("placement", {"nothing was read"});
    if (!rig.subject_info().asynchronous) return;
    if (placement.churn && stats.moves == 0) rig.Report("placement", {"nothing moved"});
    if (placement.workers == HostExpertWorkers::kCpu && stats.cpu_bytes == 0) {
      rig.Report("placement", {"the CPU computed nothing"});
    }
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
        first_wrong = fmt::format("row {} has {}, expected {}", row, fmt::join(actual, " "),
                                  fmt::join(expected, " "));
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
    const Norm norm = residual ? rig.RandomNorm(d) : Norm();
    std::optional<experts::ExpertFile> file;
    if (stored() && !rig.is_reference()) file.emplace(std::filesystem::temp_directory_path());
    ExpertStoreSpec spec = file ? NewStoredExperts(rig, *file) : ExpertStoreSpec();
    FeedForwardArgs args = {
        .norm = norm,
        .experts = file ? spec.layers.front().experts : NewFfn(rig, formats(), num_groups(), width),
        .shared = NewFfn(rig, {shared_format, shared_format, shared_format}, 1, shared_width),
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
    for (StoredLayer& layer : spec.layers) layer.router = args.router;
    const std::unique_ptr<ExpertStore> store = file ? rig->OpenExpertStore(spec) : nullptr;
    args.store = store.get();
    for (const int tokens : token_counts) {
      if (store != nullptr) args.store_layer = (args.store_layer + 1) % 2;
      // An op that waits cannot be captured.
      args.may_wait = stored() && (tokens % 2 == 1 || tokens > kMaxPostedRows) && tokens > 1;
      const int rows = rig.Rows(tokens);
      std::vector<int32_t> token_ids(rows);
      for (int row = 0; row < rows; ++row) token_ids[row] = row % distinct_rows * 7 % kVocabulary;
      args.tokens = rig.Upload(token_ids);
      std::vector<int32_t> idle(rows);
      for (int row = 0; row < rows; ++row) idle[row] = row % distinct_rows % 3 == 1 ? 1 : 0;
      args.idle_rows = tokens % 3 == 0 ? rig.Upload(idle) : nullptr;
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
      const size_t scratch_bytes = rig.Run(
          fmt::format("{} tokens", tokens), [&] { rig->FeedForward(args); },
          args.may_wait ? Rig::Launch::kDirect : Rig::Launch::kSometimesAsGraph);
      for (int round = 0; store != nullptr && round < 4; ++round) {
        store->Poll();
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
      if (std::ranges::is_sorted(token_counts)) rig.ExpectScratchGrows(scratch_bytes);

      // An error of the input reaches the output through gate and up, 1.7 times as large, and the
      // hidden values add theirs. Weights, partial outputs and router logits may be rounded too.
      double input_error = shared_width > 0 ? rig.InputError(shared_format, tokens) : 0;
      for (const WeightFormat one : formats()) {
        const bool int8_on_cpu = stored() && (one == kMxfp4 || IsBlockFormat(one)) &&
                                 placement.workers != HostExpertWorkers::kDevice;
        input_error = std::max({input_error, n_routed_experts > 0 ? rig.InputError(one, tokens) : 0,
                                int8_on_cpu ? kInt8Error : 0});
      }
      rig.Expect("out", args.out, std::hypot(rig.Roundings(14), 2 * input_error),
                 CheckRouting(rig, args, ids, counts.Cols(0, n_routed_experts)));
    }
    if (store != nullptr) CheckPathsTaken(rig, store->Stats());
  }
};

void RunsADenseLayerInEveryFormat(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    const FeedForwardCase test = {.n_routed_experts = 0,
                                  .shared_format = format,
                                  .shared_width = format == kF16 ? 200 : 448,
                                  .residual = format != kF32};
    checker.Check(test.Description(), test);
  }
}

void RunsExpertsInEveryFormat(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    for (const int width : {128, 96}) {
      const FeedForwardCase test = {
          .d = width == 128 ? 256 : 160, .format = format, .width = width};
      checker.Check(test.Description(), test);
    }
  }
}

// Experts get from a few tokens to more than a tile's, and the rings of copies go round.
void FillsTilesOfEveryHeight(Checker& checker) {
  for (const WeightFormat format : {kBf16, kFp8Block, kMxfp4, kNvfp4}) {
    const FeedForwardCase test = {
        .d = 672, .format = format, .width = 160, .token_counts = {50, 100, 200, 500}};
    checker.Check(test.Description(), test);
  }
}

void AddsSharedExpertsFusedOrNot(Checker& checker) {
  for (const FeedForwardCase& test : std::vector<FeedForwardCase>{
           {.num_fused = 2, .residual = true},
           {.format = kFp8Block, .num_fused = 1, .router = {.top_k = 3, .scale = 2.5F}},
           {.format = kMxfp4, .num_fused = 1, .residual = true},
           {.shared_width = 256, .residual = true},
           {.format = kFp8Block, .shared_format = kFp8Block, .shared_width = 128},
           {.format = kMxfp4, .shared_width = 128},
           {.format = kMxfp4, .shared_format = kFp8Block, .shared_width = 128, .swiglu_limit = 1},
       }) {
    checker.Check(test.Description(), test);
  }
}

void LeavesOutExpertsThatAreElsewhere(Checker& checker) {
  for (const FeedForwardCase& test : std::vector<FeedForwardCase>{
           {.num_elsewhere = 11},
           {.format = kFp8Block, .num_fused = 1, .residual = true, .num_elsewhere = 9},
           {.format = kMxfp4, .hash = true, .shared_width = 128, .num_elsewhere = 6},
       }) {
    checker.Check(test.Description(), test);
  }
}

// An odd number of tokens above 32 is staged, and the others are posted.
void RunsHostExpertsInEveryFormat(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    for (const auto workers : {HostExpertWorkers::kCpu, HostExpertWorkers::kDevice}) {
      FeedForwardCase test = {
          .d = 160, .format = format, .width = 96, .swiglu_limit = 1, .num_on_host = 7};
      test.token_counts = {0, 1, 1, 4, 9, 33, 128, 129, 130, 301};
      test.placement.workers = workers;
      checker.Check(test.Description(), test);
    }
  }
}

void SharesHostExpertsBetweenCpuAndLink(Checker& checker) {
  for (const FeedForwardCase& test : std::vector<FeedForwardCase>{
           {.shared_width = 256, .residual = true, .num_on_host = 12},
           {.format = kFp8Block, .num_elsewhere = 3, .num_on_host = 5},
           {.format = kMxfp4, .hash = true, .shared_width = 128, .num_on_host = 12},
           {.format = kMxfp4, .num_on_host = 1},
           // Wide enough for the two to share each expert.
           {.format = kMxfp4, .width = 416, .token_counts = {1, 1, 2, 4}, .num_on_host = 9},
           {.format = kFp8Block, .width = 384, .token_counts = {1, 1, 2, 4}, .num_on_host = 12},
           {.width = 200, .token_counts = {1, 1, 2, 4}, .num_on_host = 9},
           {.d = 128,
            .format = kMxfp4,
            .n_routed_experts = 256,
            .width = 32,
            .router = kV4Router,
            .token_counts = {1, 9, 65, 512, 1100, 1100, 1100},
            .distinct_rows = 211,
            .num_on_host = 140},
       }) {
    checker.Check(test.Description(), test);
  }
}

void MovesExpertsBetweenOps(Checker& checker) {
  for (const WeightFormat format : {kBf16, kFp8Block, kFp8Channel, kMxfp4}) {
    for (const int num_on_disk : {0, 6}) {
      FeedForwardCase test = {.format = format,
                              .n_routed_experts = 32,
                              .num_on_host = 26 - num_on_disk,
                              .num_on_disk = num_on_disk};
      test.token_counts = {301, 7, 1, 301, 9, 40, 2, 301, 301, 1, 1, 8, 4, 35, 2, 16};
      test.placement = {.swap_interval = 1, .churn = true};
      checker.Check(test.Description(), test);
      test.overflows = format == kMxfp4 && num_on_disk > 0;
      if (test.overflows) checker.Check(test.Description(), test);
    }
  }
}

void ReadsExpertsFromTheDiskInEveryFormat(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    const FeedForwardCase test = {.d = 160,
                                  .format = format,
                                  .width = 416,
                                  .token_counts = {1, 1, 4, 9, 33, 40, 301, 2},
                                  .num_on_host = 1,
                                  .num_on_disk = 8};
    checker.Check(test.Description(), test);
  }
}

// A GGUF chooses a type for each of the three matrices.
std::vector<FeedForwardCase> BlockFormatCases() {
  std::vector<FeedForwardCase> cases = {{.format = kIq2Xxs,
                                         .down_format = kQ2K,
                                         .width = 512,
                                         .shared_format = kQ8Zero,
                                         .shared_width = 96},
                                        {.format = kIq1S,
                                         .down_format = kMxfp4Blocks,
                                         .width = 288,
                                         .shared_width = 128,
                                         .residual = true},
                                        {.d = 160, .format = kNvfp4, .width = 288},
                                        {.format = kIq2Xs,
                                         .up_format = kIq3S,
                                         .down_format = kQ5One,
                                         .width = 288,
                                         .swiglu_limit = 1},
                                        {.format = kMxfp4Blocks,
                                         .up_format = kQ4K,
                                         .down_format = kF16,
                                         .width = 264,
                                         .residual = true}};
  for (FeedForwardCase& test : cases) test.token_counts = {1, 1, 2, 9, 33, 40, 137};
  return cases;
}

void RunsExpertsInBlockFormats(Checker& checker) {
  std::vector<FeedForwardCase> cases = BlockFormatCases();
  cases.push_back(
      {.format = kQ4Zero, .up_format = kQ8Zero, .num_fused = 2, .token_counts = {1, 9, 33}});
  for (const FeedForwardCase& test : cases) checker.Check(test.Description(), test);
}

void RunsHostExpertsInBlockFormats(Checker& checker) {
  for (FeedForwardCase test : BlockFormatCases()) {
    test.num_on_host = 5;
    if (test.format == kNvfp4 || test.format == kMxfp4Blocks) {
      test.placement.workers = HostExpertWorkers::kCpu;
    } else if (!test.residual) {
      test.num_on_disk = 6;
    }
    checker.Check(test.Description(), test);
  }
}

void HostExpertsOfRealShapes(Checker& checker) {
  const FeedForwardCase test = {.d = 4096,
                                .format = kMxfp4,
                                .width = 2048,
                                .router = kV4Router,
                                .swiglu_limit = 2,
                                .token_counts = {1, 1, 8, 70},
                                .distinct_rows = 3,
                                .num_on_host = 9};
  checker.Check(test.Description(), test);
}

void FollowsEveryRoutingRule(Checker& checker) {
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
    checker.Check(test.Description(), test);
  }
}

void FeedForwardRealShapes(Checker& checker) {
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
           {.d = 4096,
            .format = kIq2Xxs,
            .down_format = kQ2K,
            .width = 2048,
            .router = kV4Router,
            .shared_format = kQ8Zero,
            .shared_width = 2048},
       }) {
    test.residual = test.format != kMxfp4;
    test.token_counts = {1, 8, test.d == 2048 ? 300 : 70};
    test.distinct_rows = 5;
    checker.Check(test.Description(), test);
  }
}

}  // namespace

std::vector<OpCheck> FeedForwardChecks() {
  return {
      {"FeedForward", "RunsADenseLayerInEveryFormat", RunsADenseLayerInEveryFormat},
      {"FeedForward", "RunsExpertsInEveryFormat", RunsExpertsInEveryFormat},
      {"FeedForward", "RunsExpertsInBlockFormats", RunsExpertsInBlockFormats},
      {"FeedForward", "FillsTilesOfEveryHeight", FillsTilesOfEveryHeight},
      {"FeedForward", "AddsSharedExpertsFusedOrNot", AddsSharedExpertsFusedOrNot},
      {"FeedForward", "LeavesOutExpertsThatAreElsewhere", LeavesOutExpertsThatAreElsewhere},
      {"FeedForward", "FollowsEveryRoutingRule", FollowsEveryRoutingRule},
      {"FeedForward", "RealShapes", FeedForwardRealShapes},
      {"HostExperts", "RunInEveryFormat", RunsHostExpertsInEveryFormat},
      {"HostExperts", "RunInBlockFormats", RunsHostExpertsInBlockFormats},
      {"HostExperts", "AreSharedBetweenCpuAndLink", SharesHostExpertsBetweenCpuAndLink},
      {"HostExperts", "ChangePlaces", MovesExpertsBetweenOps},
      {"HostExperts", "AreReadFromTheDisk", ReadsExpertsFromTheDiskInEveryFormat},
      {"HostExperts", "RealShapes", HostExpertsOfRealShapes},
  };
}

}  // namespace hadal::suite
