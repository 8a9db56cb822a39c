// Defines how each CacheFormat rounds an entry, and its bytes on the host.
#pragma once

#include <cstddef>
#include <span>

#include "backend/batch.h"

namespace hadal::reference {

// An entry holds `num_narrow` narrow values, which share a scale in groups, and then BF16 values.
struct PackedLayout {
  int num_narrow;
  int narrow_bits;  // 8: E4M3. 4: E2M1, the even value in the low nibble.
  int group_size;
  DType scale_dtype;  // kF32, kE8m0 or kE4m3
  int scales_offset;
  int bf16_offset;
};

inline bool IsPacked(CacheFormat format) {
  return format != CacheFormat::kF32 && format != CacheFormat::kBf16;
}

PackedLayout LayoutOf(CacheFormat packed_format);

// kIndexFp8 and kIndexFp4 store the Hadamard transform of the values, and that is what is decoded.
void EncodeEntry(CacheFormat format, std::span<const float> values, std::byte* entry);
void DecodeEntry(CacheFormat format, const std::byte* entry, std::span<float> values);

// Replaces at most kLatentDim values with what a cache would give back for them.
void RoundLikeEntry(CacheFormat format, std::span<float> values);

}  // namespace hadal::reference
