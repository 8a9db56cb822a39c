// Decides which page holds what. It lends pages to running sequences, and keeps their full pages in
// a tree, keyed by tokens, for later sequences that begin alike. It belongs to the scheduler.
//
// A node is one page, on the device or spilled to the host. Only leaves leave the device, so a
// node's ancestors are always there if it is. A model with rings can resume only at a node that has
// a snapshot of them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cache/cache_mover.h"
#include "cache/eviction_queue.h"
#include "cache/index_pool.h"

namespace hadal {

// Page 0 is never lent: it is what the idle slot's page table points to.
inline constexpr int kReservedPages = 1;

struct PageCacheOptions {
  int num_pages = 0;  // Without the reserved one.
  int num_host_pages = 0;
  int num_snapshots = 0;
  int snapshot_interval = 0;  // In tokens, a whole number of pages.
  bool reuse_prefixes = true;
  bool needs_snapshots = false;
  int lookahead = 0;  // Tokens after a page that its contents depend on.
};

class PageCache {
  struct Node;

 public:
  // The pages of one sequence: first those that it shares through the tree, then its own.
  class Lease {
   public:
    std::span<const int32_t> pages() const { return pages_; }
    int num_shared() const { return static_cast<int>(path_.size()); }
    // The first entry of pages() that is new or has changed since the previous call.
    int TakeFirstChanged() { return std::exchange(first_changed_, std::ssize(pages_)); }

   private:
    friend class PageCache;
    std::vector<int32_t> pages_;
    std::vector<Node*> path_;
    std::string salt_;
    int first_changed_ = 0;
  };

  struct Claim {
    std::span<const int32_t> tokens;
    std::string_view salt;  // Only sequences with the same one share pages.
    int max_reused_tokens = 0;
    int num_pages = 0;    // In all, reused ones included.
    int spare_pages = 0;  // To leave available for others.
    int slot = 0;         // Whose rings a snapshot is restored to.
    // Optional. The slot's rings already hold this many of the tokens, and `tail` has the page with
    // the last of them. If the tree has just the pages before that, the lease takes it over.
    int tokens_in_slot = 0;
    Lease* tail = nullptr;
  };

  struct Hit {
    int reused_tokens = 0;
    int matched_tokens = 0;  // More than were reused if a snapshot is missing there.
  };

  PageCache(const PageCacheOptions& options, CacheMover& mover);

  // How many of the first tokens the tree has, on the device or the host.
  int MatchedTokens(std::span<const int32_t> tokens, std::string_view salt);
  // Fills an empty lease. Changes nothing if there are too few pages.
  std::optional<Hit> Acquire(Lease& lease, const Claim& claim);
  // Makes the lease hold at least `num_pages`, or else changes nothing.
  bool Grow(Lease& lease, int num_pages);
  // Shares the full pages among the first `num_computed` tokens, which must not be written again.
  // A page that the tree already has replaces the lease's own.
  void Publish(Lease& lease, std::span<const int32_t> tokens, int num_computed);
  void Release(Lease& lease);
  // Makes `copy`, which has only some of the lease's first pages, hold `num_pages` of its shared
  // ones.
  void Share(const Lease& lease, int num_pages, Lease& copy);
  // Moves the first page that is not shared to a lease of its own.
  static Lease SplitTail(Lease& lease);

  // Saves the slot's rings for the end of the lease's shared pages. Returns whether it made a new
  // snapshot.
  bool SaveSnapshot(const Lease& lease, int slot);
  // Forgets the snapshot at the end of the lease's first `num_pages`, if there is one.
  void DropSnapshot(const Lease& lease, int num_pages);

  // The latest snapshot within the lease's first `num_pages`: the number of pages before it, or 0.
  static int LatestSnapshot(const Lease& lease, int num_pages);
  // Keeps the memory of the snapshot after `num_pages` from being reused, even once the tree has
  // forgotten it. Nothing if half of all are already kept so.
  std::optional<int32_t> PinSnapshot(const Lease& lease, int num_pages);
  void UnpinSnapshot(int32_t snapshot);

  // Forgets every page that no lease holds.
  void Flush();

  const PageCacheOptions& options() const { return options_; }
  CacheMover& mover() const { return mover_; }
  int num_leased() const { return pages_.num_used() - num_cached_; }
  int num_cached() const { return num_cached_; }
  int num_spilled() const { return host_pages_.num_used(); }

  // Checks every invariant, given all leases. It takes time in proportion to the cache.
  void Audit(std::span<const Lease* const> leases) const;

 private:
  static constexpr int32_t kNone = -1;

  // The parent's id, and the tokens. A first page has the salt after those.
  using Key = std::pair<uint64_t, std::vector<int32_t>>;

  struct Pins {
    int count = 0;
    bool has_owner = true;
  };

  struct Node {
    const Key* key = nullptr;
    uint64_t id = 0;
    Node* parent = nullptr;
    int32_t page = kNone;
    int32_t host_page = kNone;
    int32_t snapshot = kNone;
    int num_leases = 0;
    int num_children = 0;
    int num_device_children = 0;
    Priority priority;  // Changes only while the node is leased, and so in no queue.
    Priority snapshot_priority;

    bool on_device() const { return page != kNone; }
  };

  int num_available() const { return pages_.num_free() + num_cached_; }
  Key KeyOfNextPage(const std::vector<Node*>& path, std::span<const int32_t> tokens,
                    std::string_view salt) const;
  std::vector<Node*> Match(std::span<const int32_t> tokens, std::string_view salt, int max_tokens);

  void Pin(Node& node);
  void PutOnDevice(Node& node, int32_t page);
  void Requeue(Node& node);
  int32_t TakePage();
  void Evict(Node& node);
  bool TrySpill(Node& node);
  void Forget(Node& node);

  void RenewSnapshot(Node& node, int num_pages);
  void DropSnapshot(Node& node);

  PageCacheOptions options_;
  CacheMover& mover_;
  IndexPool pages_;
  IndexPool host_pages_;
  IndexPool snapshots_;
  int num_cached_ = 0;  // Nodes on the device that no lease holds.

  std::map<Key, Node> nodes_;
  uint64_t last_id_ = 0;
  PriorityClock page_clock_;
  PriorityClock snapshot_clock_;
  EvictionQueue<Node> device_leaves_;
  EvictionQueue<Node> host_leaves_;
  EvictionQueue<Node> snapshot_owners_;
  std::map<int32_t, Pins> pinned_snapshots_;
};

}  // namespace hadal
