#include "backend/cpu/entry_tile.h"

#include "backend/reference/cache_entry.h"

namespace hadal::cpu {

void DecodeEntry(const Kernels& kernels, CacheFormat format, const std::byte* entry, int first,
                 int count, float* out) {
  if (!reference::IsPacked(format)) {
    const WeightFormat values =
        format == CacheFormat::kF32 ? WeightFormat::kF32 : WeightFormat::kBf16;
    kernels.decode({values, entry + EntryBytes(format, first), count}, out);
    return;
  }
  const reference::PackedLayout& layout = reference::LayoutOf(format);
  kernels.decode(
      {.format = layout.narrow_bits == 8 ? WeightFormat::kFp8Block : WeightFormat::kMxfp4,
       .values = entry,
       .count = layout.num_narrow,
       .group_size = layout.group_size,
       .scales = entry + layout.scales_offset,
       .scale_dtype = layout.scale_dtype},
      out);
  kernels.decode({WeightFormat::kBf16, entry + layout.bf16_offset, count - layout.num_narrow},
                 out + layout.num_narrow);
}

}  // namespace hadal::cpu
