// The lightning indexer, with heads across the vector lanes. Rows that see no more entries than
// they may select are not scored.
#include <numeric>

#include "backend/cpu/entry_tile.h"
#include "backend/host/sequences.h"
#include "backend/reference/attention.h"

namespace hadal::cpu {
namespace {

using reference::RowOf;

constexpr int kMaxHeads = 64;
constexpr int kIndexerRows = 32;
constexpr int kEntriesPerTask = 16 * kTileEntries;

// Writes kMaxLanes heads of `queries`, which is [kIndexDim, lanes]. Heads that only pad are 0.
void PrepareQueries(const Batch& batch, const SelectEntriesArgs& args, int row, int first_head,
                    int lanes, float* queries) {
  const reference::Rotation rotation(args.rope, batch.positions[row]);
  for (int head = first_head; head < first_head + kMaxLanes; ++head) {
    std::array<float, kIndexDim> query = {};
    if (head < args.weights.cols) {
      std::ranges::copy(reference::Block(RowOf(args.q, row), head, kIndexDim), query.begin());
      reference::PrepareIndexQuery(args, rotation, query);
    }
    for (int i = 0; i < kIndexDim; ++i) queries[i * lanes + head] = query[i];
  }
}

// Leaves out the constant factor, which does not change the order.
void ScoreEntries(const Kernels& kernels, const Batch& batch, const SelectEntriesArgs& args,
                  int row, const float* queries, int first_entry, reference::Vector scores) {
  const int lanes = RoundUp(args.weights.cols, kMaxLanes);
  std::array<float, kMaxHeads> weights = {};
  std::ranges::copy(RowOf(args.weights, row), weights.begin());
  alignas(64) std::array<float, kTileEntries * kIndexDim> keys;
  alignas(64) std::array<float, kTileEntries * kMaxHeads> products;
  const auto key_rows = Addresses<kTileEntries>(keys.data(), kIndexDim);
  ForEachChunk(scores.size(), kTileEntries, [&](int offset, int count) {
    for (int i = 0; i < count; ++i) {
      DecodeEntry(kernels, args.keys.format,
                  PagedEntry(batch, args.keys, batch.slots[row], first_entry + offset + i), 0,
                  kIndexDim, &keys[i * kIndexDim]);
    }
    kernels.gemm({.rows = count,
                  .cols = lanes,
                  .depth = kIndexDim,
                  .a = key_rows.data(),
                  .b = queries,
                  .b_stride = lanes,
                  .c = products.data(),
                  .c_stride = lanes});
    kernels.sum_positive(products.data(), count, lanes, weights.data(), &scores[offset]);
  });
}

}  // namespace

void SelectEntries(Context context, const Batch& batch, const SelectEntriesArgs& args) {
  const int lanes = RoundUp(args.weights.cols, kMaxLanes);
  const int max_rows = std::min(batch.num_tokens, kIndexerRows);
  const Tensor queries = context.TakeRows(max_rows, kIndexDim * lanes);
  const Tensor scores = context.TakeRows(max_rows, batch.position_limit / args.keys.ratio);
  if (context.scratch.measuring()) return;

  ForEachChunk(batch.num_tokens, kIndexerRows, [&](int first, int count) {
    std::array<int, kIndexerRows> num_scored = {};
    for (int row = 0; row < count; ++row) {
      const int visible = args.keys.VisibleEntries(batch.positions[first + row]);
      if (visible > args.selection.cols) {
        num_scored[row] = visible;
      } else {
        auto* selected = args.selection.Row<int32_t>(first + row);
        std::iota(selected, selected + visible, 0);
      }
    }
    const int tasks_per_row = CeilDiv(std::ranges::max(num_scored), kEntriesPerTask);
    if (tasks_per_row == 0) return;

    context.pool.ParallelFor(count * lanes / kMaxLanes, [&](int64_t task, int) {
      const int row = task * kMaxLanes / lanes;
      if (num_scored[row] == 0) return;
      PrepareQueries(batch, args, first + row, task * kMaxLanes % lanes, lanes,
                     queries.Row<float>(row));
    });
    // Consecutive tasks read the same keys, if their rows are of one sequence.
    context.pool.ParallelFor(int64_t{count} * tasks_per_row, [&](int64_t task, int) {
      const int row = task % count;
      const int entry = task / count * kEntriesPerTask;
      if (entry >= num_scored[row]) return;
      ScoreEntries(
          context.kernels, batch, args, first + row, queries.Row<float>(row), entry,
          RowOf(scores, row).subspan(entry, std::min(kEntriesPerTask, num_scored[row] - entry)));
    });
    context.pool.ParallelFor(count, [&](int64_t row, int) {
      reference::SelectBest(RowOf(scores, row).first(num_scored[row]), args, first + row);
    });
  });
}

}  // namespace hadal::cpu
