#include "backend/cpu/tiled_attention.h"

#include <cmath>

#include "backend/cpu/entry_tile.h"

namespace hadal::cpu {
namespace {

using reference::kMinusInfinity;
using reference::RowOf;
using reference::Vector;

constexpr int kHeadBlock = 32;

int WantedTasks(const ThreadPool& pool) { return 2 * pool.num_threads() - 1; }

void Scale(float factor, Vector x) {
  for (float& value : x) value *= factor;
}

}  // namespace

TiledAttention::TiledAttention(Context& context, const AttentionShape& shape, int num_rows)
    : kernels_(context.kernels),
      pool_(context.pool),
      shape_(shape),
      heads_per_kv_(shape.heads / std::max(shape.kv_heads, 1)),
      blocks_per_kv_(CeilDiv(heads_per_kv_, kHeadBlock)),
      blocks_per_row_(blocks_per_kv_ * std::max(shape.kv_heads, 1)) {
  const int max_rows = std::min(num_rows, kChunkRows);
  const int64_t max_parts =
      int64_t{shape.heads} * (max_rows + CeilDiv(WantedTasks(pool_), blocks_per_row_));
  queries_ = context.TakeRows(max_rows, shape.heads * shape.key_dim);
  part_outputs_ = context.TakeRows(max_parts, shape.value_dim);
  part_log_totals_ = context.scratch.Take<float>(max_parts);
  transposed_queries_ = context.TakeRows(pool_.num_threads(), shape.key_dim * kHeadBlock);
  tiles_ = context.TakeRows(pool_.num_threads() * kTileEntries,
                            std::max(shape.key_dim, value_offset() + shape.value_dim));
}

Vector TiledAttention::Query(int row, int head) const {
  return reference::Block(RowOf(queries_, row), head, shape_.key_dim);
}

int64_t TiledAttention::PartIndex(int row, int split, int head) const {
  return (int64_t{row} * num_splits_ + split) * shape_.heads + head;
}

void TiledAttention::Run(const EntryFinder& finder, int first_row, int num_rows) {
  int most_entries = 1;
  for (int row = 0; row < num_rows; ++row) {
    most_entries = std::max(most_entries, finder.Count(first_row + row));
  }
  num_splits_ = std::min(CeilDiv(WantedTasks(pool_), num_rows * blocks_per_row_),
                         CeilDiv(most_entries, kTileEntries));
  pool_.ParallelFor(
      int64_t{num_rows} * num_splits_ * blocks_per_row_, [&](int64_t index, int thread) {
        const int block = index % blocks_per_row_;
        const int first_in_group = block % blocks_per_kv_ * kHeadBlock;
        const Task task = {.row = static_cast<int>(index / blocks_per_row_ / num_splits_),
                           .split = static_cast<int>(index / blocks_per_row_ % num_splits_),
                           .kv_head = block / blocks_per_kv_,
                           .first_head = block / blocks_per_kv_ * heads_per_kv_ + first_in_group,
                           .num_heads = std::min(kHeadBlock, heads_per_kv_ - first_in_group)};
        Attend(finder, first_row + task.row, task, thread);
      });
}

void TiledAttention::DecodeTile(std::span<const FoundEntry> entries, int kv_head,
                                const Tensor& tile) const {
  const int width = shape_.key_dim;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto [bytes, format] = entries[i];
    DecodeEntry(kernels_, format, bytes, kv_head * width, width, tile.Row<float>(i));
    if (shape_.kv_heads == 0) continue;
    DecodeEntry(kernels_, format, bytes, (shape_.kv_heads + kv_head) * width, width,
                tile.Row<float>(i) + width);
  }
}

void TiledAttention::Attend(const EntryFinder& finder, int batch_row, const Task& task,
                            int thread) const {
  const int lanes = RoundUp(task.num_heads, kernels_.lanes);
  float* queries = transposed_queries_.Row<float>(thread);
  if (lanes > task.num_heads) std::fill_n(queries, shape_.key_dim * lanes, 0.0F);
  for (int head = 0; head < task.num_heads; ++head) {
    const Vector query = Query(task.row, task.first_head + head);
    for (int i = 0; i < shape_.key_dim; ++i) queries[i * lanes + head] = shape_.scale * query[i];
  }

  const int64_t first_part = PartIndex(task.row, task.split, task.first_head);
  const Tensor outputs = part_outputs_.Rows(first_part, task.num_heads);
  const Tensor tile = tiles_.Rows(thread * kTileEntries, kTileEntries);
  alignas(64) std::array<float, kTileEntries * kHeadBlock> scores;
  const auto keys = Addresses<kTileEntries>(tile.Row<float>(0), tile.stride);
  const auto weights = Addresses<kHeadBlock>(scores.data(), 1);
  std::array<float, kHeadBlock> largest;
  std::array<float, kHeadBlock> total = {};
  std::array<float, kHeadBlock> correction;
  largest.fill(kMinusInfinity);

  const int64_t num_entries = finder.Count(batch_row);
  const int begin = num_entries * task.split / num_splits_;
  const int end = num_entries * (task.split + 1) / num_splits_;
  ForEachChunk(end - begin, kTileEntries, [&](int offset, int count) {
    std::array<FoundEntry, kTileEntries> entries;
    finder.Find(batch_row, begin + offset, std::span(entries).first(count));
    DecodeTile(std::span(entries).first(count), task.kv_head, tile);
    kernels_.gemm({.rows = count,
                   .cols = lanes,
                   .depth = shape_.key_dim,
                   .a = keys.data(),
                   .b = queries,
                   .b_stride = lanes,
                   .c = scores.data(),
                   .c_stride = lanes});
    kernels_.softmax_step(
        {scores.data(), count, lanes, largest.data(), total.data(), correction.data()});
    for (int head = 0; head < task.num_heads && offset > 0; ++head) {
      if (correction[head] != 1) Scale(correction[head], RowOf(outputs, head));
    }
    kernels_.gemm({.rows = task.num_heads,
                   .cols = shape_.value_dim,
                   .depth = count,
                   .a = weights.data(),
                   .a_step = lanes,
                   .b = keys[0] + value_offset(),
                   .b_stride = tile.stride,
                   .c = outputs.Row<float>(0),
                   .c_stride = outputs.stride,
                   .accumulate = offset > 0});
  });
  for (int head = 0; head < task.num_heads; ++head) {
    part_log_totals_[first_part + head] = largest[head] + std::log(total[head]);
    if (end > begin) Scale(1 / total[head], RowOf(outputs, head));
  }
}

void TiledAttention::ReadOutput(int row, int head, Vector out, float sink) const {
  const auto log_total = [&](int split) { return part_log_totals_[PartIndex(row, split, head)]; };
  float largest = sink;
  for (int split = 0; split < num_splits_; ++split) largest = std::max(largest, log_total(split));
  float total = std::exp(sink - largest);
  for (int split = 0; split < num_splits_; ++split) total += std::exp(log_total(split) - largest);
  std::ranges::fill(out, 0.0F);
  for (int split = 0; split < num_splits_; ++split) {
    if (log_total(split) == kMinusInfinity) continue;  // It had no entries, and has no output.
    reference::AddScaled(std::exp(log_total(split) - largest) / total,
                         RowOf(part_outputs_, PartIndex(row, split, head)), out);
  }
}

}  // namespace hadal::cpu
