// The memory of the cache: pages and rings on the device, spilled pages and snapshots on the host.
// It is used by the thread that uses its back end.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/ring_order.h"
#include "cache/cache_mover.h"

namespace hadal {

struct CacheLayout {
  struct Ring {
    int64_t entry_bytes = 0;
    RingOrder order;
    int snapshot_entries = 0;  // The latest entries that matter at the end of a page.

    int64_t slot_bytes() const { return entry_bytes * order.capacity; }
  };

  std::vector<int64_t> page_bytes;  // For each pool.
  std::vector<Ring> rings;

  int64_t PageBytes() const;
  int64_t SnapshotBytes() const;
};

class CacheStore final : public CacheMover {
 public:
  CacheStore(Backend& backend, CacheLayout layout, int num_pages, int num_slots);

  const std::vector<void*>& pools() const { return pools_; }  // Each [pages, page_bytes].
  const std::vector<void*>& rings() const { return rings_; }  // Each [slots, capacity, entry].

  bool SpillPage(int32_t page, int32_t host_page) override;
  void RestorePage(int32_t host_page, int32_t page) override;
  bool SaveSnapshot(int slot, int length, int32_t snapshot) override;
  void RestoreSnapshot(int32_t snapshot, int length, int slot) override;

  void AllocateBuffers(int count, int64_t bytes);
  // Any thread may call these two, while the buffer is not the device's.
  const std::byte* Exported(int buffer) const { return buffers_.at(buffer).exported; }
  std::byte* ToImport(int buffer) const { return buffers_.at(buffer).memory.get(); }

  void ExportPages(std::span<const int32_t> pages, int buffer) override;
  void ExportSnapshot(int32_t snapshot, int buffer) override;
  void ImportPages(int buffer, std::span<const int32_t> pages) override;
  void ImportSnapshot(int buffer, int length, int slot) override;
  void AwaitBuffer(int buffer) override { buffers_.at(buffer).copied->Wait(); }

 private:
  // Items of one size in staging memory. Pinning memory is slow, so it is allocated a block at a
  // time, when first needed.
  class HostArray {
   public:
    HostArray(Backend& backend, int64_t item_bytes);
    bool Reserve(int32_t index);
    std::byte* At(int32_t index) const;

   private:
    Backend& backend_;
    int64_t item_bytes_;
    int64_t items_per_block_;
    std::vector<Buffer> blocks_;
    bool exhausted_ = false;
  };

  struct ParcelBuffer {
    Buffer memory;
    std::unique_ptr<Event> copied;
    std::atomic<const std::byte*> exported = nullptr;
  };

  enum class Direction { kToHost, kToDevice };

  // Returns the host address after the bytes.
  std::byte* Move(Direction direction, std::byte* host, void* device, int64_t offset,
                  int64_t bytes);
  void MovePages(Direction direction, std::byte* host, std::span<const int32_t> pages);
  void MoveSnapshot(Direction direction, std::byte* host, int slot, int length);

  Backend& backend_;
  CacheLayout layout_;
  Buffer memory_;
  std::vector<void*> pools_;
  std::vector<void*> rings_;
  HostArray host_pages_;
  HostArray snapshots_;
  std::deque<ParcelBuffer> buffers_;
};

}  // namespace hadal
