// Attention of many heads over shared entries, for a chunk of rows.
//
// Heads lie across the vector lanes, so scores and outputs are both small matrix products and an
// entry is decoded once for a block of heads. When there are too few rows to occupy the threads, a
// row's entries are split, and the parts are merged by their log-sum-exps.
#pragma once

#include "backend/cpu/ops.h"
#include "backend/reference/vectors.h"

namespace hadal::cpu {

struct FoundEntry {
  const std::byte* bytes;
  CacheFormat format;
};

// Finds the entries that each row of the batch attends to.
class EntryFinder {
 public:
  virtual ~EntryFinder() = default;
  virtual int Count(int row) const = 0;
  virtual void Find(int row, int first, std::span<FoundEntry> entries) const = 0;
};

struct AttentionShape {
  int heads;
  int key_dim;
  int value_dim;
  // 0: a value is the start of its key. Otherwise an entry has this many keys, then their values.
  int kv_heads = 0;
  float scale;
};

class TiledAttention {
 public:
  static constexpr int kChunkRows = kTokenBlock;

  TiledAttention(Context& context, const AttentionShape& shape, int num_rows);

  // Rows are counted from the start of the chunk. Set the queries, run, and then read the outputs.
  reference::Vector Query(int row, int head) const;
  int64_t query_stride() const { return queries_.stride; }
  void Run(const EntryFinder& finder, int first_row, int num_rows);
  void ReadOutput(int row, int head, reference::Vector out,
                  float sink = reference::kMinusInfinity) const;

 private:
  // Some heads of one row, over one split of its entries.
  struct Task {
    int row;
    int split;
    int kv_head;
    int first_head;
    int num_heads;
  };

  void Attend(const EntryFinder& finder, int batch_row, const Task& task, int thread) const;
  void DecodeTile(std::span<const FoundEntry> entries, int kv_head, const Tensor& tile) const;
  int64_t PartIndex(int row, int split, int head) const;
  int value_offset() const { return shape_.kv_heads > 0 ? shape_.key_dim : 0; }

  const Kernels& kernels_;
  ThreadPool& pool_;
  AttentionShape shape_;
  int heads_per_kv_;
  int blocks_per_kv_;
  int blocks_per_row_;
  int num_splits_ = 1;
  Tensor queries_;
  Tensor part_outputs_;  // This and the next: a row for each PartIndex().
  float* part_log_totals_;
  Tensor transposed_queries_;  // A row for each thread.
  Tensor tiles_;               // kTileEntries rows for each thread.
};

}  // namespace hadal::cpu
