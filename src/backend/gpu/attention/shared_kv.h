// Attention in which all heads read the same entries, each both key and value: absorbed MLA, dense
// or sparse, and V4.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_ops.h"
#include "backend/gpu/core/stream.h"

namespace hadal::gpu {

// Consecutive rows of a Batch.
struct TokenRows {
  TokenRows(const Batch& batch, int first_row, int num_rows)
      : count(num_rows),
        position_limit(batch.position_limit),
        slots(batch.slots + first_row),
        positions(batch.positions + first_row),
        offsets(batch.offsets + first_row),
        page_table(batch.page_table) {}

  int count;
  int position_limit;
  const int32_t* slots;
  const int32_t* positions;
  const int32_t* offsets;
  Tensor page_table;
};

// What the rows' own entries are made from.
struct FreshEntries {
  Tensor kv;  // [rows, kLatentDim], and kRopeDim more in MLA
  Norm norm;
};

// A token reads its paged entries and then, in V4, its window.
struct SharedKvArgs {
  TokenRows rows;
  int rows_per_sequence = 0;  // 0 if that varies.
  int heads = 0;

  Tensor q;       // [rows, heads * kLatentDim]; in V4 neither normalised nor rotated.
  Tensor q_rope;  // MLA: each head's rotary part, not rotated, kNopeDim + kRopeDim apart.
  Rope rope;
  float scale = 0;
  float q_eps = 0;               // V4
  const float* sinks = nullptr;  // V4

  CacheFormat format = CacheFormat::kBf16;  // With kWindowFp8, `paged` is in kEntryFp4.
  PagedCache paged;                         // Optional in V4.
  Tensor selection;                         // Optional.

  int window = 0;  // 0 in MLA.
  RingCache recent;
  std::byte* staged = nullptr;   // [rows, entry]: stands in for the ring at the rows' positions.
  bool sees_later_rows = false;  // WindowMode::kBlock

  // For the rows of one prompt: `paged` is its entries in order, with no page table, and `staged`
  // reaches back over the whole window.
  bool unpacked = false;

  // Given only for decode rows, whose entries then are stored on the way.
  FreshEntries fresh;

  Tensor out;  // [rows, heads * kLatentDim]
  bool rounds_output = false;
  // No kernel that writes `paged` or `selection` can still be running when this one starts.
  bool pages_are_settled = false;

  HADAL_HOST_DEVICE bool is_mla() const { return window == 0; }

  HADAL_HOST_DEVICE int PagedEntries(int position) const {
    if (paged.absent()) return 0;
    const int visible = paged.VisibleEntries(position);
    return selection.absent() || visible < selection.cols ? visible
                                                          : static_cast<int>(selection.cols);
  }

  int MaxEntries() const {
    return PagedEntries(rows.position_limit - 1) + window + (sees_later_rows ? kMaxDecodeRows : 0);
  }
};

void AttendSharedKv(Stream& stream, const SharedKvArgs& args);

// Stores args.fresh: MLA's in the pages, V4's in `staged` if that is given and else in the ring.
void StoreFreshEntries(Stream& stream, const SharedKvArgs& args);

}  // namespace hadal::gpu
