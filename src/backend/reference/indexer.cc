// The lightning indexer from V3.2 on.
#include <algorithm>
#include <numeric>

#include "backend/host/sequences.h"
#include "backend/reference/attention.h"
#include "backend/reference/cache_entry.h"

namespace hadal::reference {
namespace {

Vector BlockOfScores(Vector scores, size_t block) {
  const Vector rest = scores.subspan(block * kCandidateBlock);
  return rest.first(std::min<size_t>(rest.size(), kCandidateBlock));
}

void DropAllButCandidates(Vector scores, std::span<const int32_t> candidates) {
  for (size_t block = 0; block < CeilDiv(scores.size(), kCandidateBlock); ++block) {
    if (std::ranges::binary_search(candidates, static_cast<int32_t>(block))) continue;
    std::ranges::fill(BlockOfScores(scores, block), kMinusInfinity);
  }
}

// The best score of each block takes the place of the first scores.
void ChooseCandidates(Vector scores, std::span<int32_t> candidates) {
  const size_t newest = (scores.size() - 1) / kCandidateBlock;
  for (size_t block = 0; block < newest; ++block) {
    scores[block] = std::ranges::max(BlockOfScores(scores, block));
  }
  const std::span older = candidates.first(candidates.size() - 1);
  FindBest(scores.first(newest), older);
  std::ranges::sort(older);
  candidates.back() = static_cast<int32_t>(newest);
}

}  // namespace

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

void SelectBest(Vector scores, const SelectEntriesArgs& args, int row) {
  const std::span candidates(args.candidates.Row<int32_t>(row), args.candidates.cols);
  const CandidateUse use = scores.size() > candidates.size() * kCandidateBlock
                               ? args.candidate_use
                               : CandidateUse::kNone;
  if (use == CandidateUse::kKeepTo) DropAllButCandidates(scores, candidates);
  const std::span best(args.selection.Row<int32_t>(row),
                       std::min<size_t>(args.selection.cols, scores.size()));
  FindBest(scores, best);
  std::ranges::sort(best);
  if (use == CandidateUse::kChoose) ChooseCandidates(scores, candidates);
}

void SelectEntries(const Batch& batch, const SelectEntriesArgs& args) {
  for (int s = 0; s < NumSequences(batch); ++s) {
    const Segment sequence = SequenceAt(batch, s);
    const Rows keys = DecodeVisibleEntries(batch, args.keys, sequence);
    for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
      std::vector<float> scores = IndexScores(batch, args, row, keys);
      SelectBest(scores, args, row);
    }
  }
}

}  // namespace hadal::reference
