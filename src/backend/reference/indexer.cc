// The lightning indexer of V3.2 and V4.
#include <algorithm>
#include <numeric>

#include "backend/host/sequences.h"
#include "backend/reference/attention.h"
#include "backend/reference/cache_entry.h"

namespace hadal::reference {

void StoreIndexKeys(const Batch& batch, const StoreIndexKeysArgs& args) {
  for (int row = 0; row < batch.num_tokens; ++row) {
    const ConstVector k = RowOf(args.k, row);
    const float mean = std::reduce(k.begin(), k.end()) / kIndexDim;
    std::array<float, kIndexDim> key;
    for (int i = 0; i < kIndexDim; ++i) key[i] = k[i] - mean;
    Normalize({args.gain, args.eps}, key, key);
    for (int i = 0; i < kIndexDim; ++i) key[i] += args.bias[i];
    Rotation(args.rope, batch.positions[row]).HalfSplit(std::span(key).first(kRopeDim));
    EncodeEntry(args.cache.format, key,
                PagedEntry(batch, args.cache, batch.slots[row], batch.positions[row]));
  }
}

void PrepareIndexQuery(const SelectEntriesArgs& args, const Rotation& rotation, Vector query) {
  if (args.rope_kind == IndexRope::kHalfSplitFirst) {
    rotation.HalfSplit(query.first(kRopeDim));
  } else {
    rotation.Interleaved(query.last(kRopeDim));
  }
  if (IsPacked(args.keys.format)) RoundLikeEntry(args.keys.format, query);
}

std::vector<float> IndexScores(const Batch& batch, const SelectEntriesArgs& args, int row,
                               const Rows& keys) {
  const ConstVector weights = RowOf(args.weights, row);
  const Rotation rotation(args.rope, batch.positions[row]);
  const Rows queries(weights.size(), kIndexDim);
  for (int head = 0; head < queries.size(); ++head) {
    std::ranges::copy(Block(RowOf(args.q, row), head, kIndexDim), queries[head].begin());
    PrepareIndexQuery(args, rotation, queries[head]);
  }
  std::vector<float> scores(args.keys.VisibleEntries(batch.positions[row]));
  for (size_t entry = 0; entry < scores.size(); ++entry) {
    for (int head = 0; head < queries.size(); ++head) {
      scores[entry] += weights[head] * std::max(Dot(queries[head], keys[entry]), 0.0F);
    }
    scores[entry] /= std::sqrt(static_cast<float>(queries.size() * kIndexDim));
  }
  return scores;
}

void SelectBest(ConstVector scores, const Tensor& selection, int row) {
  const std::span best(selection.Row<int32_t>(row),
                       std::min<size_t>(selection.cols, scores.size()));
  FindBest(scores, best);
  std::ranges::sort(best);
}

void SelectEntries(const Batch& batch, const SelectEntriesArgs& args) {
  for (int s = 0; s < NumSequences(batch); ++s) {
    const Segment sequence = SequenceAt(batch, s);
    const Rows keys = DecodeVisibleEntries(batch, args.keys, sequence);
    for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
      SelectBest(IndexScores(batch, args, row, keys), args.selection, row);
    }
  }
}

}  // namespace hadal::reference
