// Checks of what V4.1 asks of the compressor, the indexer and window attention.
#include <algorithm>
#include <cmath>

#include "backend/host/sequences.h"
#include "backend/reference/attention.h"
#include "backend/reference/cache_entry.h"
#include "backend/suite/script.h"
#include "backend/suite/suite.h"

namespace hadal::suite {
namespace {

using RowScores = std::vector<std::vector<float>>;

// Groups of one or two tokens, fed with random rows.
class ShortGroups {
 public:
  ShortGroups(Rig& rig, Sequences& sequences, const PagedCache& cache)
      : rig_(rig), sequences_(sequences), gated_(cache.ratio > 1 && cache.width == kLatentDim) {
    args_ = {
        .norm = rig.RandomNorm(cache.width), .rope = sequences.NewRope(kRopeDim), .cache = cache};
    if (gated_) args_.rows = sequences.NewRing(CacheFormat::kF32, 2 * cache.width, cache.ratio);
  }

  void Store(const Batch& batch) {
    const int width = args_.cache.width;
    args_.values = rig_.Input(batch.num_tokens, width, {.f32 = true});
    if (gated_) args_.gates = rig_.Input(batch.num_tokens, width, {.f32 = true});
    if (width == kLatentDim) args_.latents = rig_.Output(batch.num_tokens, width);
    sequences_.Run([&] { rig_->Compress(batch, args_); });
    if (args_.latents.absent()) return;
    rig_.Expect("latents", args_.latents, rig_.Roundings(1), sequences_.idle_rows());
  }

 private:
  Rig& rig_;
  Sequences& sequences_;
  bool gated_;
  CompressArgs args_;
};

struct SharedWindowCase {
  int heads;
  CacheFormat format;
  int ratio;
  int top_k;
  int window;
  bool rounds_output = false;
  Script script = AwkwardScript();

  std::string Description() const {
    return fmt::format("{} heads, {}, ratio {}, top {}, window {}{}", heads, Describe(format),
                       ratio, top_k, window, rounds_output ? ", rounded" : "");
  }

  // Rounding again must change nothing.
  static bool IsRounded(const Values& out, const std::vector<bool>& idle_rows) {
    for (int64_t row = 0; row < out.rows; ++row) {
      for (int head = 0; head < out.cols / kLatentDim && !idle_rows[row]; ++head) {
        const std::span found = reference::Block(out[row], head, kLatentDim);
        std::vector<float> rounded(found.begin(), found.end());
        reference::RoundLikeEntry(CacheFormat::kWindowFp8, rounded);
        if (!std::ranges::equal(found, rounded)) return false;
      }
    }
    return true;
  }

  void operator()(Rig& rig) const {
    constexpr double kRoundings = 20;  // As for V4's attention.
    const CacheFormat entry_format =
        format == CacheFormat::kWindowFp8 ? CacheFormat::kEntryFp4 : format;
    Sequences sequences(rig, script);
    WindowAttentionArgs args = {.kv_norm = {rig.Floats(kLatentDim, 1, 0.25F), 1e-20F},
                                .rope = sequences.NewRope(kRopeDim),
                                .sinks = rig.Floats(heads, 1, 1.5F),
                                .window = window,
                                .recent = sequences.NewRing(format, kLatentDim, window),
                                .compressed = sequences.NewCache(entry_format, kLatentDim, ratio),
                                .normalizes_queries = false,
                                .rounds_output = rounds_output,
                                .reads_earlier_layer = true};
    ShortGroups entries(rig, sequences, args.compressed);
    for (const Step& step : script) {
      const Batch& batch = sequences.Begin(step);
      entries.Store(batch);
      rig->Synchronize();
      args.mode = step.only_history ? WindowMode::kStoreOnly : WindowMode::kCausal;
      args.kv = rig.Input(batch.num_tokens, kLatentDim, {.deviation = 4});
      if (!step.only_history) {
        args.q = rig.Input(batch.num_tokens, heads * kLatentDim, {.deviation = 2});
        args.out = rig.Output(batch.num_tokens, heads * kLatentDim);
        args.selection = sequences.RandomSelection(args.compressed, top_k);
      }
      sequences.Run([&] { rig->WindowAttention(batch, args); });
      if (step.only_history) continue;
      // Values near the middle between two steps of E4M3 may go either way.
      rig.Expect("out", args.out,
                 std::hypot(rig.Roundings(kRoundings), rounds_output ? kE4m3Error / 2 : 0),
                 sequences.idle_rows());
      rig.Require(!rounds_output || IsRounded(rig.Read(args.out), sequences.idle_rows()),
                  "the output is not rounded to E4M3");
    }
  }
};

void AttendsToShortGroups(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({CacheFormat::kWindowFp8})) {
    for (const SharedWindowCase& test :
         std::vector<SharedWindowCase>{{4, format, 2, 24, 5},
                                       {2, format, 1, 32, 128},
                                       {6, format, 2, 8, 16, true, BriefScript()}}) {
      checker.Check(test.Description(), test);
    }
  }
}

struct CandidateCase {
  int ratio;
  int heads;
  CacheFormat format;
  int top_k;
  int num_candidates;
  Script script = AwkwardScript();

  std::string Description() const {
    return fmt::format("ratio {}, {} heads, {}, top {} in {} blocks", ratio, heads,
                       Describe(format), top_k, num_candidates);
  }

  static RowScores Score(const Batch& batch, const SelectEntriesArgs& args) {
    RowScores scores(batch.num_tokens);
    for (int s = 0; s < NumSequences(batch); ++s) {
      const Segment sequence = SequenceAt(batch, s);
      const reference::Rows keys = reference::DecodeVisibleEntries(batch, args.keys, sequence);
      for (int row = sequence.first_row; row < EndRow(sequence) && sequence.slot != kIdleSlot;
           ++row) {
        scores[row] = reference::IndexScores(batch, args, row, keys);
      }
    }
    return scores;
  }

  bool HasCandidates(const std::vector<float>& row) const {
    return std::ssize(row) > num_candidates * kCandidateBlock;
  }

  // The newest block ranks above all others.
  RowScores OfBlocks(const RowScores& scores) const {
    RowScores blocks(scores.size());
    for (size_t row = 0; row < scores.size(); ++row) {
      if (!HasCandidates(scores[row])) continue;
      std::vector<float>& best = blocks[row];
      for (size_t entry = 0; entry < scores[row].size(); ++entry) {
        if (entry % kCandidateBlock == 0) best.push_back(scores[row][entry]);
        best.back() = std::max(best.back(), scores[row][entry]);
      }
      best.back() = std::ranges::max(best) + 1;
    }
    return blocks;
  }

  // Entries outside the candidates rank below all others.
  void KeepTo(const Values& candidates, RowScores& scores) const {
    for (size_t row = 0; row < scores.size(); ++row) {
      if (!HasCandidates(scores[row])) continue;
      const float lowest = std::ranges::min(scores[row]) - 1;
      for (size_t entry = 0; entry < scores[row].size(); ++entry) {
        const size_t block = entry / kCandidateBlock;
        if (!std::ranges::binary_search(candidates[row], static_cast<float>(block))) {
          scores[row][entry] = lowest;
        }
      }
    }
  }

  void operator()(Rig& rig) const {
    Sequences sequences(rig, script);
    SelectEntriesArgs args = {.rope = sequences.NewRope(kRopeDim),
                              .rope_kind = IndexRope::kInterleavedLast,
                              .keys = sequences.NewCache(format, kIndexDim, ratio)};
    ShortGroups keys(rig, sequences, args.keys);
    // As for V4's indexer.
    const SelectionSlack slack = {rig.Roundings(3), reference::IsPacked(format) ? 2 : 0};
    // Returns the reference's scores.
    const auto select = [&](const Batch& batch, CandidateUse use) {
      args.candidate_use = use;
      args.q = rig.Input(batch.num_tokens, heads * kIndexDim);
      args.weights = rig.Input(batch.num_tokens, heads, {.f32 = true});
      args.selection = rig.IntOutput(batch.num_tokens, top_k);
      if (!rig.is_reference()) sequences.Run([&] { rig->SelectEntries(batch, args); });
      return rig.FromReference(rig.is_reference() ? Score(batch, args) : RowScores());
    };
    for (const Step& step : script) {
      const Batch& batch = sequences.Begin(step);
      keys.Store(batch);
      if (step.only_history) continue;
      args.candidates = rig.IntOutput(batch.num_tokens, num_candidates);
      const RowScores first = select(batch, CandidateUse::kChoose);
      const Values candidates = rig.Read(args.candidates);
      rig.Report("first selection", CompareSelection(rig.Read(args.selection), first, slack));
      rig.Report("candidates", CompareSelection(candidates, OfBlocks(first), slack));
      RowScores second = select(batch, CandidateUse::kKeepTo);
      KeepTo(candidates, second);
      rig.Report("second selection", CompareSelection(rig.Read(args.selection), second, slack));
    }
  }
};

void SelectsInTwoLevels(Checker& checker) {
  for (const CacheFormat format : checker.CacheFormats({CacheFormat::kKeyFp4})) {
    for (const CandidateCase& test :
         std::vector<CandidateCase>{{1, 8, format, 32, 8}, {2, 4, format, 7, 2}}) {
      checker.Check(test.Description(), test);
    }
  }
}

void SharedEntryRealShapes(Checker& checker) {
  const SharedWindowCase window = {64,   CacheFormat::kWindowFp8, 2, 512, 128,
                                   true, LongScript(1200, 65)};
  checker.Check(window.Description(), window);
  const CandidateCase indexer = {1, 32, CacheFormat::kKeyFp4, 512, 2048, LongScript(40003, 3)};
  checker.Check(indexer.Description(), indexer);
}

}  // namespace

std::vector<OpCheck> SharedEntryChecks() {
  return {
      {"SharedEntries", "AttendsToShortGroups", AttendsToShortGroups},
      {"SharedEntries", "SelectsInTwoLevels", SelectsInTwoLevels},
      {"SharedEntries", "RealShapes", SharedEntryRealShapes},
  };
}

}  // namespace hadal::suite
