#include "cache/cache_store.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace hadal {
namespace {

constexpr int64_t kHostBlockBytes = int64_t{16} << 20;

}  // namespace

int64_t CacheLayout::PageBytes() const {
  return std::accumulate(page_bytes.begin(), page_bytes.end(), int64_t{0});
}

int64_t CacheLayout::SnapshotBytes() const {
  int64_t bytes = 0;
  for (const Ring& ring : rings) bytes += ring.snapshot_entries * ring.entry_bytes;
  return bytes;
}

CacheStore::HostArray::HostArray(Backend& backend, int64_t item_bytes)
    : backend_(backend),
      item_bytes_(std::max<int64_t>(item_bytes, 1)),
      items_per_block_(CeilDiv(kHostBlockBytes, item_bytes_)) {}

bool CacheStore::HostArray::Reserve(int32_t index) {
  while (index >= std::ssize(blocks_) * items_per_block_) {
    if (exhausted_) return false;
    try {
      blocks_.push_back(backend_.Allocate(items_per_block_ * item_bytes_, MemoryKind::kStaging));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
      Log(LogLevel::kWarning, "the host cache stops growing: {}", error.what());
      exhausted_ = true;
    }
  }
  return true;
}

std::byte* CacheStore::HostArray::At(int32_t index) const {
  return blocks_[index / items_per_block_].get() + index % items_per_block_ * item_bytes_;
}

CacheStore::CacheStore(Backend& backend, CacheLayout layout, int num_pages, int num_slots)
    : backend_(backend),
      layout_(std::move(layout)),
      host_pages_(backend, layout_.PageBytes()),
      snapshots_(backend, layout_.SnapshotBytes()) {
  std::vector<int64_t> offsets = {0};
  const auto append = [&](int64_t bytes) {
    offsets.push_back(offsets.back() + RoundUp(bytes, int64_t{kBufferAlignment}));
  };
  for (const int64_t bytes : layout_.page_bytes) append(bytes * num_pages);
  for (const auto& ring : layout_.rings) append(ring.slot_bytes() * num_slots);

  memory_ = backend.Allocate(offsets.back(), MemoryKind::kDevice);
  for (size_t i = 0; i + 1 < offsets.size(); ++i) {
    (i < layout_.page_bytes.size() ? pools_ : rings_).push_back(memory_.get() + offsets[i]);
  }
}

bool CacheStore::SpillPage(int32_t page, int32_t host_page) {
  if (!host_pages_.Reserve(host_page)) return false;
  MovePages(Direction::kToHost, host_pages_.At(host_page), {&page, 1});
  return true;
}

void CacheStore::RestorePage(int32_t host_page, int32_t page) {
  MovePages(Direction::kToDevice, host_pages_.At(host_page), {&page, 1});
}

bool CacheStore::SaveSnapshot(int slot, int length, int32_t snapshot) {
  if (!snapshots_.Reserve(snapshot)) return false;
  MoveSnapshot(Direction::kToHost, snapshots_.At(snapshot), slot, length);
  return true;
}

void CacheStore::RestoreSnapshot(int32_t snapshot, int length, int slot) {
  MoveSnapshot(Direction::kToDevice, snapshots_.At(snapshot), slot, length);
}

void CacheStore::AllocateBuffers(int count, int64_t bytes) {
  for (int i = 0; i < count; ++i) {
    ParcelBuffer& buffer = buffers_.emplace_back();
    buffer.memory = backend_.Allocate(bytes, MemoryKind::kStaging);
    buffer.copied = backend_.CreateEvent();
  }
}

void CacheStore::ExportPages(std::span<const int32_t> pages, int buffer) {
  MovePages(Direction::kToHost, ToImport(buffer), pages);
  buffers_[buffer].exported = ToImport(buffer);
  buffers_[buffer].copied->Record();
}

// A GPU's copy within the host's memory would make the caller wait for the step in flight.
void CacheStore::ExportSnapshot(int32_t snapshot, int buffer) {
  buffers_.at(buffer).exported = snapshots_.At(snapshot);
  buffers_[buffer].copied->Record();
}

void CacheStore::ImportPages(int buffer, std::span<const int32_t> pages) {
  MovePages(Direction::kToDevice, ToImport(buffer), pages);
  buffers_[buffer].copied->Record();
}

void CacheStore::ImportSnapshot(int buffer, int length, int slot) {
  MoveSnapshot(Direction::kToDevice, ToImport(buffer), slot, length);
  buffers_[buffer].copied->Record();
}

std::byte* CacheStore::Move(Direction direction, std::byte* host, void* device, int64_t offset,
                            int64_t bytes) {
  if (bytes == 0) return host;
  std::byte* address = static_cast<std::byte*>(device) + offset;
  if (direction == Direction::kToHost) {
    backend_.Copy(host, address, bytes);
  } else {
    backend_.Copy(address, host, bytes);
  }
  return host + bytes;
}

// The host has one pool after another, so that pages in a row take one copy for each pool.
void CacheStore::MovePages(Direction direction, std::byte* host, std::span<const int32_t> pages) {
  for (size_t i = 0; i < pools_.size(); ++i) {
    const int64_t bytes = layout_.page_bytes[i];
    for (std::span rest = pages; !rest.empty();) {
      const int count = PagesInARow(rest);
      host = Move(direction, host, pools_[i], rest.front() * bytes, count * bytes);
      rest = rest.subspan(count);
    }
  }
}

void CacheStore::MoveSnapshot(Direction direction, std::byte* host, int slot, int length) {
  for (size_t i = 0; i < rings_.size(); ++i) {
    const auto [entry_bytes, order, snapshot_entries] = layout_.rings[i];
    const int64_t slot_offset = layout_.rings[i].slot_bytes() * slot;
    const int count = std::min(snapshot_entries, length);
    const int first = order.IndexOf(length - count);
    const int before_wrap = std::min(count, order.capacity - first);
    host = Move(direction, host, rings_[i], slot_offset + first * entry_bytes,
                before_wrap * entry_bytes);
    host = Move(direction, host, rings_[i], slot_offset, (count - before_wrap) * entry_bytes);
  }
}

}  // namespace hadal
