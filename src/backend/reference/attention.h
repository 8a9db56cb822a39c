// The definitions of the ops in backend/attention_ops.h, and the parts of them that the CPU back
// end shares. Those parts, StoreIndexKeys and Compress do not allocate.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/attention_ops.h"
#include "backend/reference/vectors.h"

namespace hadal::reference {

void GqaAttention(const Batch& batch, const GqaAttentionArgs& args);
void MlaAttention(const Batch& batch, const MlaAttentionArgs& args);
void StoreIndexKeys(const Batch& batch, const StoreIndexKeysArgs& args);
void Compress(const Batch& batch, const CompressArgs& args);
void SelectEntries(const Batch& batch, const SelectEntriesArgs& args);
void WindowAttention(const Batch& batch, const WindowAttentionArgs& args);

// `entry` is room for cache.width values. It holds the rotated keys, then the values.
void StoreGqaEntry(const Batch& batch, const GqaAttentionArgs& args, int row, Vector entry);
void StoreMlaEntry(const Batch& batch, const MlaAttentionArgs& args, int row);

// V4's entries and queries alike: the norm, then RoPE on the last kRopeDim values.
void NormalizeAndRotate(const Norm& norm, const Rotation& rotation, ConstVector x, Vector out);

// What WindowAttention does to one head before and after it attends.
void PrepareWindowQuery(const WindowAttentionArgs& args, const Rotation& rotation, int row,
                        int head, Vector query);
void FinishWindowOutput(const WindowAttentionArgs& args, const Rotation& rotation, Vector out);

// Prepares one head of an indexer's query, in place.
void PrepareIndexQuery(const SelectEntriesArgs& args, const Rotation& rotation, Vector query);

// The indexer's score of each entry that a row sees.
std::vector<float> IndexScores(const Batch& batch, const SelectEntriesArgs& args, int row,
                               const Rows& keys);

// Fills a row of the op's results from the scores of the entries that it sees, and spoils those.
void SelectBest(Vector scores, const SelectEntriesArgs& args, int row);

// The entries of a paged cache that a row attends to: all that are visible, or its selection.
class ChosenEntries {
 public:
  ChosenEntries(const Batch& batch, const PagedCache& cache, const Tensor& selection, int row);

  int size() const { return size_; }
  int operator[](int i) const { return selected_ != nullptr ? selected_[i] : i; }

 private:
  int size_ = 0;
  const int32_t* selected_ = nullptr;
};

// The positions that a row of WindowAttention sees, both included.
struct WindowSpan {
  int first;
  int last;
};
WindowSpan WindowOf(const Batch& batch, const WindowAttentionArgs& args, int row);

// Every entry that the last row of a sequence sees.
Rows DecodeVisibleEntries(const Batch& batch, const PagedCache& cache, const Segment& sequence);

// One head. Each entry is a key, or holds one, and likewise a value.
struct Head {
  ConstVector query;
  float scale = 1;
  float sink = kMinusInfinity;
  int key_offset = 0;
  int value_offset = 0;
  Vector out;
};
void Attend(const Head& head, std::span<const ConstVector> entries);

}  // namespace hadal::reference
