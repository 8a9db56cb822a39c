// Cache entries decoded to floats, a few at a time, as the left side of a Gemm.
#pragma once

#include <array>

#include "backend/cpu/ops.h"

namespace hadal::cpu {

// A multiple of the kernels' tile heights. Decoded latents of this many fit a second-level cache.
inline constexpr int kTileEntries = 48;

// Columns [first, first + count) of an entry, or all of it in a packed format.
void DecodeEntry(const Kernels& kernels, CacheFormat format, const std::byte* entry, int first,
                 int count, float* out);

// The addresses of the first kSize rows of a matrix, or of its first columns with a stride of 1.
template <int kSize>
std::array<const float*, kSize> Addresses(const float* first, int64_t stride, int count = kSize) {
  std::array<const float*, kSize> addresses;
  for (int i = 0; i < count; ++i) addresses[i] = first + i * stride;
  return addresses;
}

}  // namespace hadal::cpu
