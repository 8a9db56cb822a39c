// The compressor of V4 and V4.1, and their attention over a window and compressed entries.
#include <algorithm>

#include "backend/host/sequences.h"
#include "backend/reference/attention.h"
#include "backend/reference/cache_entry.h"
#include "backend/ring_order.h"
#include "base/error.h"

namespace hadal::reference {
namespace {

// One token's share in a compressed entry: cache.width channels of each.
struct Member {
  const float* values;
  const float* gates;
  const float* ape;  // May be null.

  float Logit(int channel) const { return gates[channel] + (ape != nullptr ? ape[channel] : 0); }
};

// A ring entry holds a token's values and then its gates.
float* RingRow(const CompressArgs& args, int slot, int position) {
  const int index = OrderOfRows(args.rows, args.cache.ratio).IndexOf(position);
  return reinterpret_cast<float*>(RingEntry(args.rows, slot, index));
}

Member MemberAt(const CompressArgs& args, const Segment& sequence, int position, int first_col) {
  const int64_t width = args.values.cols;
  const float* ape =
      args.ape != nullptr ? args.ape + position % args.cache.ratio * width + first_col : nullptr;
  if (position < sequence.first_position) {
    const float* kept = RingRow(args, sequence.slot, position) + first_col;
    return {kept, kept + width, ape};
  }
  const int row = sequence.first_row + position - sequence.first_position;
  return {args.values.Row<float>(row) + first_col, args.gates.Row<float>(row) + first_col, ape};
}

// Overlapping groups take the first halves of the group before, and their own second halves.
void PoolGroup(const CompressArgs& args, const Segment& sequence, int entry, Vector pooled) {
  const PagedCache& cache = args.cache;
  const bool overlaps = cache.ratio == kOverlappingRatio;
  const int start = entry * cache.ratio;
  std::array<Member, kPageTokens> members;
  int count = 0;
  for (int p = overlaps && entry > 0 ? start - cache.ratio : start; p < start + cache.ratio; ++p) {
    members[count++] = MemberAt(args, sequence, p, overlaps && p >= start ? cache.width : 0);
  }

  for (int channel = 0; channel < cache.width; ++channel) {
    std::array<float, kPageTokens> weights;
    for (int i = 0; i < count; ++i) weights[i] = members[i].Logit(channel);
    Softmax(std::span(weights).first(count));
    for (int i = 0; i < count; ++i) pooled[channel] += weights[i] * members[i].values[channel];
  }
}

// `row` completes a group.
void StoreCompressedEntry(const Batch& batch, const CompressArgs& args, const Segment& sequence,
                          int row) {
  const PagedCache& cache = args.cache;
  const int entry = batch.positions[row] / cache.ratio;
  std::array<float, kLatentDim> storage = {};
  const Vector pooled = std::span(storage).first(cache.width);
  if (args.gates.absent()) {
    std::ranges::copy(RowOf(args.values, row), pooled.begin());
  } else {
    PoolGroup(args, sequence, entry, pooled);
  }
  Normalize(args.norm, pooled, pooled);
  if (!args.latents.absent()) std::ranges::copy(pooled, RowOf(args.latents, row).begin());
  Rotation(args.rope, entry * cache.ratio).Interleaved(pooled.last(kRopeDim));
  EncodeEntry(cache.format, pooled, PagedEntry(batch, cache, sequence.slot, entry));
}

// The window entries of the positions from `first_position` to the end of the sequence's rows.
Rows WindowEntries(const WindowAttentionArgs& args, const Segment& sequence, int first_position,
                   const Rows& fresh) {
  const int num_kept = sequence.first_position - first_position;
  Rows entries(num_kept + sequence.num_tokens, kLatentDim);
  for (int i = 0; i < num_kept; ++i) {
    DecodeEntry(args.recent.format, RingEntry(args.recent, sequence.slot, first_position + i),
                entries[i]);
  }
  for (int i = 0; i < sequence.num_tokens; ++i) {
    std::ranges::copy(fresh[sequence.first_row + i], entries[num_kept + i].begin());
    RoundLikeEntry(args.recent.format, entries[num_kept + i]);
  }
  return entries;
}

void AttendWithAllHeads(const WindowAttentionArgs& args, int row, int position,
                        std::span<const ConstVector> entries) {
  const Rotation rotation(args.rope, position);
  for (int head = 0; head < args.q.cols / kLatentDim; ++head) {
    std::array<float, kLatentDim> query;
    PrepareWindowQuery(args, rotation, row, head, query);
    const Vector out = Block(RowOf(args.out, row), head, kLatentDim);
    Attend({.query = query,
            .scale = 1 / std::sqrt(float{kLatentDim}),
            .sink = args.sinks[head],
            .out = out},
           entries);
    FinishWindowOutput(args, rotation, out);
  }
}

void AttendForSequence(const Batch& batch, const WindowAttentionArgs& args, const Segment& sequence,
                       const Rows& fresh) {
  const int oldest = WindowOf(batch, args, sequence.first_row).first;
  const Rows recent = WindowEntries(args, sequence, oldest, fresh);
  const Rows compressed = DecodeVisibleEntries(batch, args.compressed, sequence);
  for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
    std::vector<ConstVector> entries;
    const WindowSpan window = WindowOf(batch, args, row);
    for (int p = window.first; p <= window.last; ++p) entries.emplace_back(recent[p - oldest]);
    const ChosenEntries chosen(batch, args.compressed, args.selection, row);
    for (int i = 0; i < chosen.size(); ++i) entries.emplace_back(compressed[chosen[i]]);
    AttendWithAllHeads(args, row, batch.positions[row], entries);
  }
}

}  // namespace

void NormalizeAndRotate(const Norm& norm, const Rotation& rotation, ConstVector x, Vector out) {
  Normalize(norm, x, out);
  rotation.Interleaved(out.last(kRopeDim));
}

void PrepareWindowQuery(const WindowAttentionArgs& args, const Rotation& rotation, int row,
                        int head, Vector query) {
  NormalizeAndRotate({.eps = args.normalizes_queries ? args.kv_norm.eps : 0}, rotation,
                     Block(RowOf(args.q, row), head, kLatentDim), query);
}

void FinishWindowOutput(const WindowAttentionArgs& args, const Rotation& rotation, Vector out) {
  rotation.UndoInterleaved(out.last(kRopeDim));
  if (args.rounds_output) RoundLikeEntry(CacheFormat::kWindowFp8, out);
}

void Compress(const Batch& batch, const CompressArgs& args) {
  const int ratio = args.cache.ratio;
  const RingOrder order = OrderOfRows(args.rows, ratio);
  HADAL_CHECK(args.gates.absent() || order.circle() >= order.edge_rows + ratio + kMaxDecodeRows);
  for (int s = 0; s < NumSequences(batch); ++s) {
    const Segment sequence = SequenceAt(batch, s);
    for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
      if ((batch.positions[row] + 1) % ratio == 0) {
        StoreCompressedEntry(batch, args, sequence, row);
      } else if (!args.latents.absent()) {
        std::ranges::fill(RowOf(args.latents, row), 0.0F);
      }
    }
    if (args.gates.absent()) continue;
    for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
      if (row + order.Lifetime(batch.positions[row]) < EndRow(sequence)) continue;
      float* kept = RingRow(args, sequence.slot, batch.positions[row]);
      std::ranges::copy(RowOf(args.values, row), kept);
      std::ranges::copy(RowOf(args.gates, row), kept + args.values.cols);
    }
  }
}

WindowSpan WindowOf(const Batch& batch, const WindowAttentionArgs& args, int row) {
  if (args.mode != WindowMode::kBlock) {
    return {std::max(batch.positions[row] - args.window + 1, 0), batch.positions[row]};
  }
  const int block_start = batch.positions[row - row % batch.rows_per_decode];
  return {std::max(block_start - args.window, 0), block_start + batch.rows_per_decode - 1};
}

void WindowAttention(const Batch& batch, const WindowAttentionArgs& args) {
  const Rows fresh(batch.num_tokens, kLatentDim);
  for (int row = 0; row < batch.num_tokens; ++row) {
    NormalizeAndRotate(args.kv_norm, Rotation(args.rope, batch.positions[row]), RowOf(args.kv, row),
                       fresh[row]);
  }
  if (args.mode != WindowMode::kStoreOnly) {
    for (int s = 0; s < NumSequences(batch); ++s) {
      AttendForSequence(batch, args, SequenceAt(batch, s), fresh);
    }
  }
  if (args.mode == WindowMode::kBlock) return;
  for (int row = 0; row < batch.num_tokens; ++row) {
    EncodeEntry(args.recent.format, fresh[row],
                RingEntry(args.recent, batch.slots[row], batch.positions[row]));
  }
}

}  // namespace hadal::reference
