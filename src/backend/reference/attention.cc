// Attention over a paged cache: grouped-query, and latent (DeepSeek-V2 report, 2.1).
#include "backend/reference/attention.h"

#include <algorithm>

#include "backend/host/host_matrix.h"
#include "backend/host/sequences.h"
#include "backend/reference/cache_entry.h"

namespace hadal::reference {
namespace {

void StoreAtPosition(const Batch& batch, const PagedCache& cache, int row, ConstVector entry) {
  EncodeEntry(cache.format, entry,
              PagedEntry(batch, cache, batch.slots[row], batch.positions[row]));
}

std::vector<ConstVector> Pick(const Rows& entries, const ChosenEntries& chosen) {
  std::vector<ConstVector> picked(chosen.size());
  for (int i = 0; i < chosen.size(); ++i) picked[i] = entries[chosen[i]];
  return picked;
}

// The absorbed form: the query moves into the latent space, and the output comes back from it.
void DecodeLatentUp(const LatentUp& kv_b, int head, const Rows& up) {
  if (!kv_b.split()) {
    for (int i = 0; i < up.size(); ++i) HostMatrix(kv_b.whole).DecodeRow(head, i, up[i].data());
    return;
  }
  for (int col = 0; col < kLatentDim; ++col) {
    std::array<float, kNopeDim> column;
    HostMatrix(kv_b.keys).DecodeRow(head, col, column.data());
    for (int i = 0; i < kNopeDim; ++i) up[i][col] = column[i];
  }
  for (int i = 0; i < kNopeDim; ++i)
    HostMatrix(kv_b.values).DecodeRow(head, i, up[kNopeDim + i].data());
}

// `up` is the head's part of kv_b: kNopeDim rows that make keys, then kNopeDim that make values.
void AttendInLatentSpace(const Rows& up, const Rotation& rotation, float scale, ConstVector q,
                         std::span<const ConstVector> entries, Vector out) {
  std::array<float, kLatentEntryDim> storage = {};
  const Vector query = storage;
  for (int i = 0; i < kNopeDim; ++i) AddScaled(q[i], up[i], query.first(kLatentDim));
  std::ranges::copy(q.last(kRopeDim), query.last(kRopeDim).begin());
  rotation.Interleaved(query.last(kRopeDim));

  std::array<float, kLatentDim> latent;
  Attend({.query = query, .scale = scale, .out = latent}, entries);
  for (int i = 0; i < kNopeDim; ++i) out[i] = Dot(up[kNopeDim + i], latent);
}

}  // namespace

ChosenEntries::ChosenEntries(const Batch& batch, const PagedCache& cache, const Tensor& selection,
                             int row) {
  if (cache.absent()) return;
  size_ = cache.VisibleEntries(batch.positions[row]);
  if (selection.absent()) return;
  size_ = std::min<int>(size_, selection.cols);
  selected_ = selection.Row<int32_t>(row);
}

Rows DecodeVisibleEntries(const Batch& batch, const PagedCache& cache, const Segment& sequence) {
  Rows entries(ChosenEntries(batch, cache, {}, EndRow(sequence) - 1).size(), cache.width);
  for (int i = 0; i < entries.size(); ++i) {
    DecodeEntry(cache.format, PagedEntry(batch, cache, sequence.slot, i), entries[i]);
  }
  return entries;
}

void Attend(const Head& head, std::span<const ConstVector> entries) {
  std::vector<float> weights(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    weights[i] = head.scale * Dot(head.query, entries[i].subspan(head.key_offset));
  }
  Softmax(weights, head.sink);
  std::ranges::fill(head.out, 0.0F);
  for (size_t i = 0; i < entries.size(); ++i) {
    AddScaled(weights[i], entries[i].subspan(head.value_offset), head.out);
  }
}

void StoreGqaEntry(const Batch& batch, const GqaAttentionArgs& args, int row, Vector entry) {
  std::ranges::copy(RowOf(args.k, row), entry.begin());
  std::ranges::copy(RowOf(args.v, row), entry.begin() + args.k.cols);
  const Rotation rotation(args.rope, batch.positions[row], args.head_dim);
  for (int head = 0; head < args.k.cols / args.head_dim; ++head) {
    rotation.HalfSplit(Block(entry, head, args.head_dim));
  }
  StoreAtPosition(batch, args.cache, row, entry);
}

void GqaAttention(const Batch& batch, const GqaAttentionArgs& args) {
  std::vector<float> entry(args.cache.width);
  for (int row = 0; row < batch.num_tokens; ++row) StoreGqaEntry(batch, args, row, entry);

  const int heads_per_kv = args.q.cols / args.k.cols;
  std::vector<float> query(args.head_dim);
  for (int s = 0; s < NumSequences(batch); ++s) {
    const Segment sequence = SequenceAt(batch, s);
    const Rows history = DecodeVisibleEntries(batch, args.cache, sequence);
    for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
      const std::vector<ConstVector> entries = Pick(history, {batch, args.cache, {}, row});
      const Rotation rotation(args.rope, batch.positions[row], args.head_dim);
      for (int head = 0; head < args.q.cols / args.head_dim; ++head) {
        std::ranges::copy(Block(RowOf(args.q, row), head, args.head_dim), query.begin());
        rotation.HalfSplit(query);
        const int key_offset = head / heads_per_kv * args.head_dim;
        Attend({.query = query,
                .scale = args.scale,
                .key_offset = key_offset,
                .value_offset = static_cast<int>(args.k.cols) + key_offset,
                .out = Block(RowOf(args.out, row), head, args.head_dim)},
               entries);
      }
    }
  }
}

void StoreMlaEntry(const Batch& batch, const MlaAttentionArgs& args, int row) {
  std::array<float, kLatentEntryDim> storage;
  const Vector entry = storage;
  std::ranges::copy(RowOf(args.kv, row), entry.begin());
  Normalize(args.kv_norm, entry.first(kLatentDim), entry.first(kLatentDim));
  Rotation(args.rope, batch.positions[row]).Interleaved(entry.last(kRopeDim));
  StoreAtPosition(batch, args.cache, row, entry);
}

void MlaAttention(const Batch& batch, const MlaAttentionArgs& args) {
  for (int row = 0; row < batch.num_tokens; ++row) StoreMlaEntry(batch, args, row);
  std::vector<Rows> histories;
  histories.reserve(NumSequences(batch));
  for (int s = 0; s < NumSequences(batch); ++s) {
    histories.push_back(DecodeVisibleEntries(batch, args.cache, SequenceAt(batch, s)));
  }

  const Rows up(2 * kNopeDim, kLatentDim);
  for (int head = 0; head < args.kv_b.heads(); ++head) {
    DecodeLatentUp(args.kv_b, head, up);
    for (int s = 0; s < NumSequences(batch); ++s) {
      const Segment sequence = SequenceAt(batch, s);
      for (int row = sequence.first_row; row < EndRow(sequence); ++row) {
        AttendInLatentSpace(up, Rotation(args.rope, batch.positions[row]), args.scale,
                            Block(RowOf(args.q, row), head, kNopeDim + kRopeDim),
                            Pick(histories[s], {batch, args.cache, args.selection, row}),
                            Block(RowOf(args.out, row), head, kNopeDim));
      }
    }
  }
}

}  // namespace hadal::reference
