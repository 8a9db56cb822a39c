// Runs the indexer over as many rows at a time as their scores have room for.
#include <algorithm>

#include "backend/gpu/indexer/scores.cuh"
#include "backend/gpu/ops.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int64_t kMaxScoresAtOnce = int64_t{128} << 20;
// The chosen groups are listed in shared memory.
constexpr int kMaxTopK = kMaxSharedBytes > 64 << 10 ? 16384 : 8192;
constexpr int kMinRowsToGather = 8;

// Some rows of a batch, whose segments are then of no use.
struct RowRange {
  RowRange(const Batch& whole, const SelectEntriesArgs& all, int first, int end)
      : batch(whole), args(all) {
    batch.num_tokens = end - first;
    batch.slots += first;
    batch.positions += first;
    args.q = all.q.Rows(first, end - first);
    args.weights = all.weights.Rows(first, end - first);
    args.selection = all.selection.Rows(first, end - first);
    args.candidates = all.candidates.Rows(first, end - first);
  }

  Batch batch;
  SelectEntriesArgs args;
};

// Scores rows `first` to `end`, prompt by prompt where the chip's own kernel pays.
void ScoreByPrompt(Stream& stream, const Batch& batch, const SelectEntriesArgs& args, int first,
                   int end, const GatheredKeys& keys, RoundedQuery* queries, const Scores& scores) {
  const auto score_paged = [&](int from, int to) {
    const RowRange range(batch, args, from, to);
    ScorePagedKeys(stream, range.batch, range.args, queries, scores.From(from - first));
  };
  if (first < batch.num_decode_tokens) score_paged(first, std::min(end, batch.num_decode_tokens));
  const int first_scored_position = (args.selection.cols + 1) * args.keys.ratio - 1;
  for (const Segment& prompt : batch.prefills) {
    const int skipped = std::max(first_scored_position - prompt.first_position, 0);
    const int from = std::max(first, prompt.first_row + skipped);
    const int to = std::min(end, prompt.first_row + prompt.num_tokens);
    if (to - from >= kMinRowsToGather) {
      stream.chip().score_prompt(stream, batch.page_table.Row<int32_t>(prompt.slot),
                                 prompt.first_position + from - prompt.first_row,
                                 RowRange(batch, args, from, to).args, keys, queries,
                                 scores.From(from - first));
    } else if (to > from) {
      score_paged(from, to);
    }
  }
}

}  // namespace

void SelectEntries(Stream& stream, const Batch& batch, const SelectEntriesArgs& args) {
  if (args.weights.cols > kMaxIndexHeads || args.selection.cols > kMaxTopK) {
    Fail(ErrorCode::kUnsupported,
         "the GPU's indexer takes at most {} heads and the top {}, not {} and {}", kMaxIndexHeads,
         kMaxTopK, args.weights.cols, args.selection.cols);
  }
  HADAL_CHECK(HoldsIndexKeys(args.keys.format) && args.keys.entries_per_page() >= 32);
  const int most_visible = args.keys.VisibleEntries(batch.position_limit - 1);
  if (most_visible <= args.selection.cols) {
    SelectBestScores(stream, batch, args, {});
    return;
  }
  const int64_t stride = RoundUp(most_visible, kScoreRowAlignment);
  const int64_t capacity = std::min(batch.num_tokens * stride, kMaxScoresAtOnce);
  Scratch scratch(stream);
  const Scores scores = {.entries = scratch.Take<uint32_t>(capacity),
                         .maxima = scratch.Take<uint32_t>(capacity / kScoreGroup),
                         .stride = stride};
  const bool by_prompt =
      stream.chip().score_prompt != nullptr && args.keys.format != CacheFormat::kBf16;
  const GatheredKeys keys =
      by_prompt ? stream.chip().take_gathered_keys(scratch, most_visible) : GatheredKeys();
  auto* queries = scratch.Take<RoundedQuery>(batch.num_tokens);
  const int step = capacity / stride;
  for (int first = 0; first < batch.num_tokens; first += step) {
    const int end = std::min(first + step, batch.num_tokens);
    const RowRange range(batch, args, first, end);
    if (by_prompt) {
      ScoreByPrompt(stream, batch, args, first, end, keys, queries, scores);
    } else {
      ScorePagedKeys(stream, range.batch, range.args, queries, scores);
    }
    UseCandidates(stream, range.batch, range.args, scores);
    SelectBestScores(stream, range.batch, range.args, scores);
  }
}

}  // namespace hadal::gpu
