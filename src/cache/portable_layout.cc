#include "cache/portable_layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>

namespace hadal {
namespace {

static_assert(std::endian::native == std::endian::little, "stored numbers are little-endian");

// These names are hashed into every key on disk.
std::string_view StoredNameOf(CacheFormat format) {
  switch (format) {
    case CacheFormat::kF32:
      return "f32";
    case CacheFormat::kBf16:
      return "bf16";
    case CacheFormat::kLatentFp8:
      return "latent-fp8";
    case CacheFormat::kEntryFp8:
      return "entry-fp8";
    case CacheFormat::kIndexFp8:
      return "index-fp8";
    case CacheFormat::kIndexFp4:
      return "index-fp4";
    case CacheFormat::kWindowFp8:
      return "window-fp8";
    case CacheFormat::kEntryFp4:
      return "entry-fp4";
    case CacheFormat::kKeyFp4:
      break;
  }
  return "key-fp4";
}

// Calls visit(format, staged offset, portable offset, bytes) for each stretch of the pages that is
// contiguous in both.
template <typename Visit>
void ForEachStretch(const PortableLayout& layout, int num_pages, const RankShare& share,
                    const Visit& visit) {
  const int64_t page_bytes = layout.BytesOf({.num_pages = 1});
  int64_t staged = 0;
  int64_t in_page = 0;
  for (size_t i = 0; i < layout.pools.size(); ++i) {
    const auto [format, entries, entry_bytes, ways] = layout.pools[i];
    const int num_stretches = ways == 1 ? 1 : 2 * entries;
    const int64_t stride = entries * entry_bytes / num_stretches;
    const int64_t bytes = stride / ways;
    for (int page = 0; page < num_pages; ++page) {
      const int64_t first = page * page_bytes + in_page + share.parts[i] * bytes;
      for (int stretch = 0; stretch < num_stretches; ++stretch, staged += bytes) {
        visit(format, staged, first + stretch * stride, static_cast<size_t>(bytes));
      }
    }
    in_page += entries * entry_bytes;
  }
}

}  // namespace

int64_t PortableLayout::BytesOf(Parcel parcel) const {
  int64_t bytes = 0;
  for (const Part& pool : pools) bytes += pool.entry_bytes * pool.entries * parcel.num_pages;
  if (!parcel.is_snapshot()) return bytes;
  for (const Part& ring : rings) {
    bytes += ring.entry_bytes * std::min(ring.entries, parcel.first_page * kPageTokens);
  }
  return bytes;
}

int64_t PortableLayout::StagedBytesOf(Parcel parcel) const {
  if (parcel.is_snapshot()) return BytesOf(parcel);
  int64_t bytes = 0;
  for (const Part& pool : pools) bytes += pool.entry_bytes / pool.ways * pool.entries;
  return bytes * parcel.num_pages;
}

std::string PortableLayout::Describe() const {
  std::string text = fmt::format("lookahead {}\n", lookahead);
  const auto add = [&](std::string_view kind, const Part& part) {
    if (part.entries == 0) return;
    text += fmt::format("{} {} {} x {}\n", kind, StoredNameOf(part.format), part.entries,
                        part.entry_bytes);
  };
  for (const Part& pool : pools) add("pool", pool);
  for (const Part& ring : rings) add("ring", ring);
  return text;
}

void PortableLayout::FromStaged(Parcel parcel, const RankShare& share, const std::byte* staged,
                                std::byte* portable) const {
  if (parcel.is_snapshot()) std::memcpy(portable, staged, BytesOf(parcel));
  ForEachStretch(*this, parcel.num_pages, share,
                 [&](CacheFormat format, int64_t from, int64_t to, size_t bytes) {
                   ToEntryOrder(share.order, format, {staged + from, bytes}, portable + to);
                 });
}

void PortableLayout::ToStaged(Parcel parcel, const RankShare& share, const std::byte* portable,
                              std::byte* staged) const {
  if (parcel.is_snapshot()) std::memcpy(staged, portable, BytesOf(parcel));
  ForEachStretch(*this, parcel.num_pages, share,
                 [&](CacheFormat format, int64_t to, int64_t from, size_t bytes) {
                   FromEntryOrder(share.order, format, {portable + from, bytes}, staged + to);
                 });
}

}  // namespace hadal
