#include "backend/page_order.h"

#include <cstdint>
#include <cstring>

namespace hadal {
namespace {

constexpr int64_t kKeyScaleBytes = 4;

bool IsSplit(PageOrder order, CacheFormat format) {
  switch (format) {
    case CacheFormat::kIndexFp8:
    case CacheFormat::kIndexFp4:
    case CacheFormat::kKeyFp4:
      return order == PageOrder::kSplitKeys;
    case CacheFormat::kF32:
    case CacheFormat::kBf16:
    case CacheFormat::kLatentFp8:
    case CacheFormat::kEntryFp8:
    case CacheFormat::kWindowFp8:
    case CacheFormat::kEntryFp4:
      break;
  }
  return false;
}

// Exchanges the bits of `mask` with those `distance` above them.
uint32_t SwapBits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t difference = (word ^ (word >> distance)) & mask;
  return word ^ difference ^ (difference << distance);
}

uint32_t InterleaveNibbles(uint32_t word) {
  return SwapBits(SwapBits(word, 0x0000ff00, 8), 0x00f000f0, 4);
}

uint32_t SeparateNibbles(uint32_t word) {
  return SwapBits(SwapBits(word, 0x00f000f0, 4), 0x0000ff00, 8);
}

template <bool kToEntries>
void ReorderKeys(CacheFormat format, std::span<const std::byte> page, std::byte* out) {
  const int64_t entry_bytes = EntryBytes(format, kIndexDim);
  const int64_t value_bytes = entry_bytes - kKeyScaleBytes;
  const int64_t count = std::ssize(page) / entry_bytes;
  const auto move = [&](int64_t split, int64_t entry, bool has_nibbles) {
    uint32_t word = 0;
    std::memcpy(&word, page.data() + (kToEntries ? split : entry), sizeof(word));
    if (has_nibbles) word = kToEntries ? InterleaveNibbles(word) : SeparateNibbles(word);
    std::memcpy(out + (kToEntries ? entry : split), &word, sizeof(word));
  };
  for (int64_t key = 0; key < count; ++key) {
    for (int64_t at = 0; at < value_bytes; at += sizeof(uint32_t)) {
      move(key * value_bytes + at, key * entry_bytes + at, format != CacheFormat::kIndexFp8);
    }
    move(count * value_bytes + key * kKeyScaleBytes, key * entry_bytes + value_bytes, false);
  }
}

}  // namespace

void ToEntryOrder(PageOrder order, CacheFormat format, std::span<const std::byte> page,
                  std::byte* out) {
  if (IsSplit(order, format)) return ReorderKeys<true>(format, page, out);
  std::memcpy(out, page.data(), page.size());
}

void FromEntryOrder(PageOrder order, CacheFormat format, std::span<const std::byte> page,
                    std::byte* out) {
  if (IsSplit(order, format)) return ReorderKeys<false>(format, page, out);
  std::memcpy(out, page.data(), page.size());
}

}  // namespace hadal
