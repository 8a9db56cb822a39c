// Finds the sequences of a batch, and their cache entries, in host memory. Entries follow one
// another inside a page or a ring.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/batch.h"

namespace hadal {

inline int NumSequences(const Batch& batch) {
  return batch.num_decode_tokens / batch.rows_per_decode + static_cast<int>(batch.prefills.size());
}

inline Segment SequenceAt(const Batch& batch, int index) {
  const int num_decodes = batch.num_decode_tokens / batch.rows_per_decode;
  if (index >= num_decodes) return batch.prefills[index - num_decodes];
  const int row = index * batch.rows_per_decode;
  return {.slot = batch.slots[row],
          .first_row = row,
          .num_tokens = batch.rows_per_decode,
          .first_position = batch.positions[row]};
}

inline int EndRow(const Segment& sequence) { return sequence.first_row + sequence.num_tokens; }

inline std::byte* PagedEntry(const Batch& batch, const PagedCache& cache, int slot, int entry) {
  const int64_t page = batch.page_table.Row<int32_t>(slot)[entry / cache.entries_per_page()];
  return static_cast<std::byte*>(cache.data) + page * cache.page_bytes() +
         entry % cache.entries_per_page() * EntryBytes(cache.format, cache.width);
}

inline std::byte* RingEntry(const RingCache& ring, int slot, int position) {
  return static_cast<std::byte*>(ring.data) + slot * ring.slot_bytes() +
         position % ring.capacity * EntryBytes(ring.format, ring.width);
}

}  // namespace hadal
