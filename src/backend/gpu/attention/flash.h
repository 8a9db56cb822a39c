// Flash attention with separate keys and values: GQA, MLA in its expanded form, and the vision
// tower.
#pragma once

#include <cstdint>

#include "backend/batch.h"
#include "backend/gpu/core/stream.h"

namespace hadal::gpu {

// Prompt chunks that share a launch, as one of its parameters.
struct SegmentTable {
  static constexpr int kCapacity = 32;

  void Add(const Segment& segment) {
    segments[size] = segment;
    first_keys[size++] = total_keys;
    const int keys = segment.first_position + segment.num_tokens;
    total_keys += keys;
    max_keys = keys > max_keys ? keys : max_keys;
    max_tokens = segment.num_tokens > max_tokens ? segment.num_tokens : max_tokens;
  }

  int size = 0;
  int max_tokens = 0;
  int max_keys = 0;
  int total_keys = 0;
  Segment segments[kCapacity];
  int first_keys[kCapacity] = {};  // Where each one's keys start if all are laid end to end.
};

// One vector for each row and head.
struct HeadVectors {
  const Bf16* data = nullptr;
  int64_t row_stride = 0;
  int head_stride = 0;

  HADAL_HOST_DEVICE const Bf16* At(int64_t row, int head) const {
    return data + row * row_stride + head * head_stride;
  }
};

// Queries and keys are already rotated. In MLA they have a second part, kRopeDim wide.
struct FlashArgs {
  int kv_heads = 0;
  int group = 1;  // Query heads for each of those.
  int head_dim = 0;
  bool has_tail = false;
  float scale = 0;
  HeadVectors q;
  HeadVectors q_tail;
  HeadVectors keys;
  HeadVectors key_tail;
  HeadVectors values;
  Tensor page_table;  // Leads to the rows of the keys. Absent: SegmentTable::first_keys does.
  Tensor out;         // [T, kv_heads * group * head_dim]
};

void FlashPrefill(Stream& stream, const FlashArgs& args, const SegmentTable& table);

// Each row of `out` sees the keys of all, which are not paged. There is no group and no tail.
void FlashUnmasked(Stream& stream, const FlashArgs& args);

// The decode rows of `batch`, from pages.
void FlashDecode(Stream& stream, const FlashArgs& args, const Batch& batch);

}  // namespace hadal::gpu
