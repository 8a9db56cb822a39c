// Runs the indexer over as many rows at a time as their scores have room for.
#include <algorithm>

#include "backend/gpu/indexer/scores.cuh"
#include "backend/gpu/ops.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int64_t kMaxScoresAtOnce = int64_t{128} << 20;
constexpr int kMaxTopK = 16384;  // The chosen groups are listed in shared memory.

struct RowRange {
  Batch batch;
  SelectEntriesArgs args;
};

RowRange RangeOf(const Batch& batch, const SelectEntriesArgs& args, int first, int count) {
  RowRange range = {batch, args};
  range.batch.num_tokens = count;
  range.batch.slots += first;
  range.batch.positions += first;
  range.args.q = args.q.Rows(first, count);
  range.args.weights = args.weights.Rows(first, count);
  range.args.selection = args.selection.Rows(first, count);
  return range;
}

int64_t ScoreStride(const SelectEntriesArgs& args, int position_limit) {
  return RoundUp(std::max(args.keys.VisibleEntries(position_limit - 1), 1), kScoreRowAlignment);
}

}  // namespace

void SelectEntries(Stream& stream, const Batch& batch, const SelectEntriesArgs& args) {
  if (args.weights.cols > kMaxIndexHeads || args.selection.cols > kMaxTopK) {
    Fail(ErrorCode::kUnsupported,
         "the GPU's indexer takes at most {} heads and the top {}, not {} and {}", kMaxIndexHeads,
         kMaxTopK, args.weights.cols, args.selection.cols);
  }
  HADAL_CHECK(args.keys.format != CacheFormat::kF32 && args.keys.entries_per_page() >= 32);
  if (args.keys.VisibleEntries(batch.position_limit - 1) <= args.selection.cols) {
    SelectBestScores(stream, batch, args, {});
    return;
  }
  const int64_t stride = ScoreStride(args, batch.position_limit);
  const int64_t capacity = std::min(batch.num_tokens * stride, kMaxScoresAtOnce);
  Scratch scratch(stream);
  const Scores scores = {.entries = scratch.Take<uint32_t>(capacity),
                         .maxima = scratch.Take<uint32_t>(capacity / kScoreGroup),
                         .stride = stride};
  const int step = capacity / stride;
  for (int first = 0; first < batch.num_tokens; first += step) {
    const RowRange range = RangeOf(batch, args, first, std::min(step, batch.num_tokens - first));
    ScorePagedKeys(stream, range.batch, range.args, scores);
    SelectBestScores(stream, range.batch, range.args, scores);
  }
}

}  // namespace hadal::gpu
