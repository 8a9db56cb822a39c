// Checks of the attention ops, the compressor and the indexer.
#include "backend/reference/attention.h"

#include <cmath>
#include <optional>

#include "backend/host/sequences.h"
#include "backend/suite/script.h"
#include "backend/suite/suite.h"

namespace hadal::suite {
namespace {

using enum CacheFormat;

// Logits have a deviation of up to 2, so each of the 3 roundings that reach them counts 4 times.
// The weights, the values and the output are rounded as well, before and after a projection.
constexpr double kAttentionRoundings = 20;

struct GqaCase {
  int heads;
  int kv_heads;
  int head_dim;
  CacheFormat format = kBf16;
  Script script = AwkwardScript();

  std::string Description() const {
    return fmt::format("{} heads, {} kv heads of {}, {}", heads, kv_heads, head_dim,
                       Describe(format));
  }

  void operator()(Rig& rig) const {
    Sequences sequences(rig, script);
    GqaAttentionArgs args = {.head_dim = head_dim,
                             .rope = sequences.NewRope(head_dim, 1.1F),
                             .scale = 1.5F / std::sqrt(static_cast<float>(head_dim)),
                             .cache = sequences.NewCache(format, 2 * kv_heads * head_dim)};
    for (const Step& step : script) {
      const Batch& batch = sequences.Begin(step);
      args.q = rig.Input(batch.num_tokens, heads * head_dim);
      args.k = rig.Input(batch.num_tokens, kv_heads * head_dim);
      args.v = rig.Input(batch.num_tokens, kv_heads * head_dim);
      args.out = rig.Output(batch.num_tokens, heads * head_dim);
      if (step.only_history && rig.is_reference()) {
        std::vector<float> entry(args.cache.width);
        for (int row = 0; row < batch.num_tokens; ++row) {
          reference::StoreGqaEntry(batch, args, row, entry);
        }
      } else {
        sequences.Run([&] { rig->GqaAttention(batch, args); });
      }
      if (step.only_history) continue;
      rig.Expect("out", args.out, rig.Roundings(kAttentionRoundings), sequences.idle_rows());
    }
  }
};

void GqaTakesAwkwardBatches(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats()) {
    for (const GqaCase& test : std::vector<GqaCase>{
             {9, 3, 64, format}, {4, 4, 16, format}, {2, 1, 80, format}, {20, 1, 32, format}}) {
      checker.Check(test.Description(), test);
    }
  }
}

void GqaRealShapes(Checker& checker) {
  for (const GqaCase& test : std::vector<GqaCase>{{12, 2, 128, kBf16, LongScript(1500, 130)},
                                                  {64, 8, 128, kBf16, BriefScript()},
                                                  {9, 3, 64, kBf16, CrowdScript(70, 1)}}) {
    checker.Check(test.Description(), test);
  }
}

struct MlaCase {
  int heads;
  WeightFormat weight_format;
  CacheFormat format;
  int top_k = 0;
  Script script = AwkwardScript();
  std::optional<WeightFormat> split_keys;  // Their format.

  std::string Description() const {
    return fmt::format(
        "{} heads, kv_b in {}{}, {}, top {}", heads, TraitsOf(weight_format).name,
        split_keys ? fmt::format(" with keys in {}", TraitsOf(*split_keys).name) : "",
        Describe(format), top_k);
  }

  void operator()(Rig& rig) const {
    constexpr int kHistoryHeads = 4;  // The cache does not depend on the heads.
    const auto new_kv_b = [&](int groups) -> LatentUp {
      if (!split_keys)
        return {rig.RandomMatrix(
            {weight_format, groups, 2 * kNopeDim, kLatentDim, MatrixUse::kLatentUp})};
      // Half the usual deviation, since a key sums four times as many terms as a row has.
      return {.keys = rig.RandomMatrix(
                  {*split_keys, groups, kLatentDim, kNopeDim, MatrixUse::kLatentKeys}, 0.5F),
              .values = rig.RandomMatrix({weight_format, groups, kNopeDim, kLatentDim})};
    };
    const LatentUp kv_b = new_kv_b(heads);
    Sequences sequences(rig, script);
    MlaAttentionArgs args = {.kv_norm = rig.RandomNorm(kLatentDim),
                             .rope = sequences.NewRope(kRopeDim, 1.1F),
                             .scale = 0.115F,
                             .cache = sequences.NewCache(format, kLatentDim + kRopeDim)};
    for (const Step& step : script) {
      const Batch& batch = sequences.Begin(step);
      args.kv_b = step.only_history ? new_kv_b(kHistoryHeads) : kv_b;
      args.q = rig.Input(batch.num_tokens, args.kv_b.heads() * (kNopeDim + kRopeDim));
      args.kv = rig.Input(batch.num_tokens, kLatentDim + kRopeDim);
      args.out = rig.Output(batch.num_tokens, args.kv_b.heads() * kNopeDim);
      args.selection =
          top_k > 0 && !step.only_history ? sequences.RandomSelection(args.cache, top_k) : Tensor();
      if (step.only_history && rig.is_reference()) {
        for (int row = 0; row < batch.num_tokens; ++row) reference::StoreMlaEntry(batch, args, row);
      } else {
        sequences.Run([&] { rig->MlaAttention(batch, args); });
      }
      if (step.only_history) continue;
      // No back end rounds the latents to FP8 for kv_b.
      const double error =
          std::hypot(rig.Roundings(kAttentionRoundings), rig.InputError(weight_format, 1),
                     split_keys ? rig.InputError(*split_keys, 1) : 0);
      rig.Expect("out", args.out, error, sequences.idle_rows());
    }
  }
};

void MlaTakesAwkwardBatches(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({kLatentFp8})) {
    const MlaCase test = {4, WeightFormat::kBf16, format};
    checker.Check(test.Description(), test);
  }
}

void AttendsToTheSelectionOnly(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({kLatentFp8})) {
    const MlaCase test = {4, WeightFormat::kFp8Block, format, format == kBf16 ? 24 : 128};
    checker.Check(test.Description(), test);
  }
}

void TakesKvBInEveryFormat(Checker& checker) {
  for (const WeightFormat format : kWeightFormats) {
    const MlaCase test = {format == WeightFormat::kF16 ? 20 : 4, format, kBf16, 0, BriefScript()};
    checker.Check(test.Description(), test);
  }
  for (const MlaCase& test : std::vector<MlaCase>{
           {4, WeightFormat::kQ5K, kBf16, 0, BriefScript()},
           {4, WeightFormat::kQ4K, kBf16, 0, BriefScript(), WeightFormat::kIq4Nl},
           {2, WeightFormat::kQ8Zero, kBf16, 0, AwkwardScript(), WeightFormat::kF16}}) {
    checker.Check(test.Description(), test);
  }
}

void TakesTheFewLatentHeadsOfOneRank(Checker& checker) {
  for (const int heads : {1, 2}) {
    const MlaCase test = {heads, WeightFormat::kBf16, kBf16, 0, BriefScript()};
    checker.Check(test.Description(), test);
  }
}

void RealShapesOfV2Lite(Checker& checker) {
  for (const Script& script : {AwkwardScript(), LongScript(2100, 70), CrowdScript(70, 1)}) {
    const MlaCase test = {16, WeightFormat::kBf16, kBf16, 0, script};
    checker.Check(test.Description(), test);
  }
}

void RealShapesOfV3(Checker& checker) {
  for (const MlaCase& test : std::vector<MlaCase>{
           {128, WeightFormat::kFp8Block, kBf16, 0, LongScript(700, 33)},
           {64, WeightFormat::kMxfp4, kLatentFp8, 0, BriefScript()},
           {128, WeightFormat::kFp8Block, kLatentFp8, 0, CrowdScript(20, 2)},
           {128, WeightFormat::kFp8Block, kLatentFp8, 2048, LongScript(2300, 9)}}) {
    checker.Check(test.Description(), test);
  }
}

// A compressor and its state, fed with random rows.
class Compressor {
 public:
  Compressor(Rig& rig, Sequences& sequences, const PagedCache& cache)
      : rig_(rig), width_(cache.ratio == 4 ? 2 * cache.width : cache.width) {
    // Overlapping groups read 8 rows, and their ring sets 8 more apart.
    args_ = {.ape = rig.Floats(cache.ratio * width_, 0, 1),
             .norm = rig.RandomNorm(cache.width),
             .rope = sequences.NewRope(kRopeDim),
             .rows = sequences.NewRing(kF32, 2 * width_, cache.ratio == 4 ? 16 : cache.ratio),
             .cache = cache};
  }

  const CompressArgs& NextArgs(int num_tokens) {
    args_.values = rig_.Input(num_tokens, width_, {.f32 = true});
    args_.gates = rig_.Input(num_tokens, width_, {.f32 = true});
    return args_;
  }

 private:
  Rig& rig_;
  int width_;
  CompressArgs args_;
};

struct IndexerCase {
  int ratio;  // 1: V3.2. 4: V4.
  int heads;
  CacheFormat format;
  int top_k;
  Script script = AwkwardScript();
  bool all_tied = false;

  std::string Description() const {
    return fmt::format("ratio {}, {} heads, {}, top {}", ratio, heads, Describe(format), top_k);
  }

  std::vector<std::vector<float>> Scores(const Batch& batch, const SelectEntriesArgs& args) const {
    std::vector<std::vector<float>> scores(batch.num_tokens);
    for (int s = 0; s < NumSequences(batch); ++s) {
      const Segment sequence = SequenceAt(batch, s);
      if (sequence.slot == kIdleSlot) continue;
      const reference::Rows keys = reference::DecodeVisibleEntries(batch, args.keys, sequence);
      for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
        scores[row] = reference::IndexScores(batch, args, row, keys);
        if (!all_tied) continue;
        // Ranks the entries as the rule for ties does, with room between the last in and first out.
        for (int entry = 0; entry < std::ssize(scores[row]); ++entry) {
          scores[row][entry] = entry < top_k ? 1 : -1;
        }
      }
    }
    return scores;
  }

  void operator()(Rig& rig) const {
    Sequences sequences(rig, script);
    const PagedCache cache = sequences.NewCache(format, kIndexDim, ratio);
    Compressor compressor(rig, sequences, cache);
    StoreIndexKeysArgs store = {.gain = rig.Floats(kIndexDim, 1, 0.25F),
                                .bias = rig.Floats(kIndexDim, 0, 0.25F),
                                .eps = 1e-6F,
                                .rope = sequences.NewRope(kRopeDim),
                                .cache = cache};
    SelectEntriesArgs select = {
        .rope = store.rope,
        .rope_kind = ratio == 1 ? IndexRope::kHalfSplitFirst : IndexRope::kInterleavedLast,
        .keys = cache};
    for (const Step& step : script) {
      const Batch& batch = sequences.Begin(step);
      if (ratio == 1) {
        store.k = rig.Input(batch.num_tokens, kIndexDim);
        sequences.Run([&] { rig->StoreIndexKeys(batch, store); });
      } else {
        const CompressArgs& compress = compressor.NextArgs(batch.num_tokens);
        sequences.Run([&] { rig->Compress(batch, compress); });
      }
      if (step.only_history) continue;
      select.q = rig.Input(batch.num_tokens, heads * kIndexDim);
      select.weights =
          rig.Input(batch.num_tokens, heads, {.f32 = true, .deviation = all_tied ? 0.0F : 1.0F});
      select.selection = rig.IntOutput(batch.num_tokens, top_k);
      const auto scores = rig.FromReference(rig.is_reference() ? Scores(batch, select)
                                                               : std::vector<std::vector<float>>());
      if (rig.is_reference()) continue;
      sequences.Run([&] { rig->SelectEntries(batch, select); });
      // Query, key and weight are rounded. In a packed format, the last bit of an f32 now and then
      // decides which way a value goes, and one step of E2M1 is a quarter of the value.
      const bool packed = format == kIndexFp8 || format == kIndexFp4;
      rig.Report("selection", CompareSelection(rig.Read(select.selection), scores,
                                               {rig.Roundings(3), packed ? 2 + top_k / 128 : 0}));
    }
  }
};

void SelectsTheBestPositions(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({kIndexFp8})) {
    for (const IndexerCase& test :
         std::vector<IndexerCase>{{1, 32, format, 128}, {1, 4, format, 7}}) {
      checker.Check(test.Description(), test);
    }
  }
}

void SelectsTheBestCompressedEntries(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({kIndexFp4})) {
    for (const IndexerCase& test :
         std::vector<IndexerCase>{{4, 32, format, 32}, {4, 20, format, 3}}) {
      checker.Check(test.Description(), test);
    }
  }
}

void IndexerGoesOnFromTheLastPageEdge(Checker& checker) {
  const Script script = {{.prefills = {{1, 0, 512}, {2, 0, 270}}, .only_history = true},
                         {.prefills = {{1, 384, 9}, {2, 128, 5}}}};
  const IndexerCase test = {4, 32, kBf16, 16, script};
  checker.Check(test.Description(), test);
}

void LowerIndicesWinTies(Checker& checker) {
  const IndexerCase test = {1, 32, kBf16, 128, LongScript(9000, 3), true};
  checker.Check(test.Description(), test);
  const IndexerCase few = {1, 4, kBf16, 17, LongScript(9003, 3), true};
  checker.Check(few.Description(), few);
}

void IndexerRealShapes(Checker& checker) {
  for (const IndexerCase& test :
       std::vector<IndexerCase>{{1, 64, kIndexFp8, 2048, LongScript(2000, 130)},
                                {1, 64, kIndexFp8, 2048, LongScript(70000, 3)},
                                {1, 4, kIndexFp8, 61, LongScript(20011, 3)},
                                {4, 64, kIndexFp4, 512, LongScript(9001, 130)},
                                {4, 64, kBf16, 1024, LongScript(9001, 9)},
                                {4, 64, kIndexFp4, 16, CrowdScript(70, 2)}}) {
    checker.Check(test.Description(), test);
  }
}

struct WindowCase {
  int heads;
  CacheFormat format;
  int ratio = 0;
  int top_k = 0;
  int window = 128;
  Script script = AwkwardScript();
  bool drafts_blocks = false;  // As DSpark does: decodes attend in blocks, and all rows are stored.

  std::string Description() const {
    return fmt::format("{} heads, {}, ratio {}, top {}, window {}{}", heads, Describe(format),
                       ratio, top_k, window, drafts_blocks ? ", blocks" : "");
  }

  void RunMode(Rig& rig, Sequences& sequences, const Step& step, WindowAttentionArgs args,
               WindowMode mode) const {
    const Batch& batch = sequences.Begin(step);
    args.mode = mode;
    args.kv = rig.Input(batch.num_tokens, kLatentDim, {.deviation = 4});
    if (mode != WindowMode::kStoreOnly) {
      args.q = rig.Input(batch.num_tokens, heads * kLatentDim, {.deviation = 4});
      args.out = rig.Output(batch.num_tokens, heads * kLatentDim);
      if (top_k > 0) args.selection = sequences.RandomSelection(args.compressed, top_k);
    }
    sequences.Run([&] { rig->WindowAttention(batch, args); });
    if (mode == WindowMode::kStoreOnly) return;
    rig.Expect("out", args.out, rig.Roundings(kAttentionRoundings), sequences.idle_rows());
  }

  void operator()(Rig& rig) const {
    Sequences sequences(rig, script);
    WindowAttentionArgs args = {.kv_norm = {rig.Floats(kLatentDim, 1.5F, 0.25F), 1e-6F},
                                .rope = sequences.NewRope(kRopeDim),
                                .sinks = rig.Floats(heads, 1, 1.5F),
                                .window = window,
                                .recent = sequences.NewRing(format, kLatentDim, window)};
    std::optional<Compressor> compressor;
    if (ratio > 0) {
      args.compressed = sequences.NewCache(format, kLatentDim, ratio);
      compressor.emplace(rig, sequences, args.compressed);
    }
    for (const Step& step : script) {
      if (compressor) {
        const Batch& batch = sequences.Begin(step);
        const CompressArgs& compress = compressor->NextArgs(batch.num_tokens);
        sequences.Run([&] { rig->Compress(batch, compress); });
      }
      if (drafts_blocks) {
        Step decodes = step;
        decodes.prefills.clear();
        RunMode(rig, sequences, decodes, args, WindowMode::kBlock);
      }
      RunMode(rig, sequences, step, args,
              step.only_history || drafts_blocks ? WindowMode::kStoreOnly : WindowMode::kCausal);
    }
  }
};

void SlidesOverRecentPositions(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({kEntryFp8})) {
    const WindowCase test = {4, format};
    checker.Check(test.Description(), test);
  }
}

void AddsCompressedEntries(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({kEntryFp8})) {
    // A short window leaves the compressed entries enough weight for a fault in them to show.
    for (const WindowCase& test : std::vector<WindowCase>{
             {4, format, 4, 0, 5}, {4, format, 128, 0, 5}, {4, format, 4, 24, 128}}) {
      checker.Check(test.Description(), test);
    }
  }
}

void TakesTheFewWindowHeadsOfOneRank(Checker& checker) {
  for (const int heads : {2, 8}) {
    const WindowCase test = {heads, kEntryFp8, 4, 24, 128, BriefScript()};
    checker.Check(test.Description(), test);
  }
}

void LetsABlockSeeAllOfItself(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({kEntryFp8})) {
    for (const int window : {128, 5}) {
      const WindowCase test = {
          .heads = 4, .format = format, .window = window, .drafts_blocks = true};
      checker.Check(test.Description(), test);
    }
  }
}

void WindowRealShapes(Checker& checker) {
  for (const WindowCase& test :
       std::vector<WindowCase>{{64, kEntryFp8, 4, 512, 128, LongScript(2500, 65)},
                               {64, kEntryFp8, 128, 0, 128, LongScript(9000, 65)},
                               {128, kBf16, 4, 1024, 128, LongScript(4200, 9)},
                               {16, kEntryFp8, 4, 16, 128, CrowdScript(70, 2)},
                               {64, kEntryFp8, 0, 0, 128, CrowdScript(9, 5), true}}) {
    checker.Check(test.Description(), test);
  }
}

}  // namespace

std::vector<OpCheck> AttentionChecks() {
  return {
      {"Gqa", "TakesAwkwardBatches", GqaTakesAwkwardBatches},
      {"Gqa", "RealShapes", GqaRealShapes},
      {"Mla", "TakesAwkwardBatches", MlaTakesAwkwardBatches},
      {"Mla", "AttendsToTheSelectionOnly", AttendsToTheSelectionOnly},
      {"Mla", "TakesKvBInEveryFormat", TakesKvBInEveryFormat},
      {"Mla", "TakesTheFewHeadsOfOneRank", TakesTheFewLatentHeadsOfOneRank},
      {"Mla", "RealShapesOfV2Lite", RealShapesOfV2Lite},
      {"Mla", "RealShapesOfV3", RealShapesOfV3},
      {"Indexer", "SelectsTheBestPositions", SelectsTheBestPositions},
      {"Indexer", "SelectsTheBestCompressedEntries", SelectsTheBestCompressedEntries},
      {"Indexer", "GoesOnFromTheLastPageEdge", IndexerGoesOnFromTheLastPageEdge},
      {"Indexer", "LowerIndicesWinTies", LowerIndicesWinTies},
      {"Indexer", "RealShapes", IndexerRealShapes},
      {"Window", "SlidesOverRecentPositions", SlidesOverRecentPositions},
      {"Window", "AddsCompressedEntries", AddsCompressedEntries},
      {"Window", "LetsABlockSeeAllOfItself", LetsABlockSeeAllOfItself},
      {"Window", "TakesTheFewHeadsOfOneRank", TakesTheFewWindowHeadsOfOneRank},
      {"Window", "RealShapes", WindowRealShapes},
  };
}

}  // namespace hadal::suite
