// Which sequence and position each row of a step belongs to, and where sequences keep their state.
//
// A running sequence owns a slot. State that grows with the sequence lives in pages, found through
// the slot's row of the page table. State of fixed size lives in the slot's rings. Both are
// addressed by absolute position, so rolling back only means using an earlier position again.
#pragma once

#include <cstdint>
#include <span>

#include "base/portable.h"
#include "base/tensor.h"

namespace hadal {

// Widths that every published DeepSeek model shares.
inline constexpr int kLatentDim = 512;  // kv_lora_rank, and head_dim in V4.
inline constexpr int kRopeDim = 64;
inline constexpr int kLatentEntryDim = kLatentDim + kRopeDim;  // An entry of MLA's cache.
inline constexpr int kNopeDim = 128;                           // qk_nope_head_dim and v_head_dim.
inline constexpr int kIndexDim = 128;
inline constexpr int kStreams = 4;  // hc_mult.

inline constexpr int kPageTokens = 128;

// Rows that only pad a batch belong to this slot. Its pages and rings are real, and hold nothing
// of use.
inline constexpr int kIdleSlot = 0;

// The most rows that a decoding sequence has in one step: a token and its drafts.
inline constexpr int kMaxDecodeRows = 8;

// Consecutive prompt tokens of one sequence.
struct Segment {
  int slot = 0;
  int first_row = 0;
  int num_tokens = 0;
  int first_position = 0;
};

// A sequence's rows are adjacent, at consecutive positions. Decoding sequences come first, and the
// host does not know their positions. Only kIdleSlot may occur as more than one sequence.
struct Batch {
  int num_tokens = 0;
  int num_decode_tokens = 0;
  int rows_per_decode = 1;
  std::span<const Segment> prefills;  // Host memory, read during the call; covers the other rows.
  int position_limit = 0;             // Every position is below this.

  const int32_t* slots = nullptr;      // [num_tokens]
  const int32_t* positions = nullptr;  // [num_tokens]
  const int32_t* offsets = nullptr;    // [num_tokens]: earlier rows of the same sequence.
  Tensor page_table;                   // [slots, pages per sequence], i32
};

// How a cache entry is rounded. Scales are powers of two: the smallest that brings the group's
// largest magnitude, taken as at least 1e-4 (E4M3) or 6 * 2^-126 (E2M1), into range.
enum class CacheFormat {
  kF32,
  kBf16,
  kLatentFp8,  // MLA: 512 E4M3, 4 f32 scales (one per 128), 64 BF16.
  kEntryFp8,   // V4: 448 E4M3, 64 BF16, 7 E8M0 scales (one per 64), one byte of padding.
  kIndexFp8,   // V3.2: Hadamard transform, then 128 E4M3 and one f32 scale.
  kIndexFp4,   // V4: Hadamard transform, then 128 E2M1 and 4 E8M0 scales (one per 32).
  // V4.1's, which have no BF16 part and no transform.
  kWindowFp8,  // 512 E4M3 and 16 E8M0 scales (one per 32).
  kEntryFp4,   // 512 E2M1 and 32 E4M3 scales (one per 16), each the nearest to the largest / 6.
  kKeyFp4,     // 128 E2M1 and 4 E8M0 scales (one per 32).
};

HADAL_HOST_DEVICE constexpr int64_t EntryBytes(CacheFormat format, int width) {
  switch (format) {
    case CacheFormat::kF32:
      return int64_t{4} * width;
    case CacheFormat::kBf16:
      return int64_t{2} * width;
    case CacheFormat::kLatentFp8:
      return 656;
    case CacheFormat::kEntryFp8:
      return 584;
    case CacheFormat::kIndexFp8:
      return 132;
    case CacheFormat::kWindowFp8:
      return 528;
    case CacheFormat::kEntryFp4:
      return 288;
    case CacheFormat::kIndexFp4:
    case CacheFormat::kKeyFp4:
      break;
  }
  return 68;
}

// Whether index keys may be in this format on a GPU.
constexpr bool HoldsIndexKeys(CacheFormat format) {
  return format == CacheFormat::kBf16 || format == CacheFormat::kIndexFp8 ||
         format == CacheFormat::kIndexFp4 || format == CacheFormat::kKeyFp4;
}

// One entry per `ratio` tokens. A page's bytes are contiguous, so the engine can copy them; their
// order inside the page is the back end's PageOrder. Entries that were never written hold any bits.
struct PagedCache {
  void* data = nullptr;  // [pages, page_bytes()]
  CacheFormat format = CacheFormat::kF32;
  int width = 0;  // Values in an entry; 0 when the layer has no such cache.
  int ratio = 1;  // Divides kPageTokens.

  HADAL_HOST_DEVICE bool absent() const { return width == 0; }
  HADAL_HOST_DEVICE int entries_per_page() const { return kPageTokens / ratio; }
  HADAL_HOST_DEVICE int64_t page_bytes() const {
    return entries_per_page() * EntryBytes(format, width);
  }
  // The token that completes an entry already sees it.
  HADAL_HOST_DEVICE int VisibleEntries(int position) const { return (position + 1) / ratio; }
};

// The entries of a slot's latest `capacity` positions; position p is at index p % capacity.
// `capacity` is at least the span that a token reads, plus kMaxDecodeRows. An op reads the
// positions before its batch from the ring and then leaves its own there, however many rows it has.
struct RingCache {
  void* data = nullptr;  // [slots, capacity, entry]
  CacheFormat format = CacheFormat::kF32;
  int width = 0;
  int capacity = 0;

  HADAL_HOST_DEVICE int64_t slot_bytes() const { return capacity * EntryBytes(format, width); }
};

}  // namespace hadal
