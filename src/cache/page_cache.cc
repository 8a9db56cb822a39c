#include "cache/page_cache.h"

#include <algorithm>
#include <set>

#include "backend/batch.h"
#include "base/error.h"

namespace hadal {

PageCache::PageCache(const PageCacheOptions& options, CacheMover& mover)
    : options_(options),
      mover_(mover),
      pages_(kReservedPages, options.num_pages),
      host_pages_(0, options.num_host_pages),
      snapshots_(0, options.num_snapshots) {}

std::optional<PageCache::Hit> PageCache::Acquire(Lease& lease, const Claim& claim) {
  HADAL_CHECK(lease.pages_.empty());
  std::vector<Node*> path = Match(claim.tokens, claim.salt, claim.max_reused_tokens);
  Hit hit{.matched_tokens = static_cast<int>(path.size()) * kPageTokens};
  const bool goes_on =
      claim.tail != nullptr && std::ssize(path) == (claim.tokens_in_slot - 1) / kPageTokens;
  const bool restores = options_.needs_snapshots && !goes_on;
  while (restores && !path.empty() && path.back()->snapshot == kNone) path.pop_back();
  hit.reused_tokens = goes_on ? claim.tokens_in_slot : static_cast<int>(path.size()) * kPageTokens;

  const auto already_leased = (goes_on ? 1 : 0) + std::ranges::count_if(path, [](const Node* node) {
                                return node->num_leases > 0;
                              });
  if (claim.num_pages - already_leased + claim.spare_pages > num_available()) return std::nullopt;

  // The whole path is pinned first, so that making room for one of its pages cannot evict another.
  for (Node* node : path) Pin(*node);
  for (Node* node : path) {
    if (!node->on_device()) {
      const int32_t page = TakePage();
      mover_.RestorePage(node->host_page, page);
      PutOnDevice(*node, page);
    }
    lease.pages_.push_back(node->page);
  }
  if (goes_on) lease.pages_.push_back(std::exchange(*claim.tail, {}).pages_.front());
  if (!path.empty() && path.back()->snapshot != kNone) {
    if (restores) mover_.RestoreSnapshot(path.back()->snapshot, hit.reused_tokens, claim.slot);
    RenewSnapshot(*path.back(), static_cast<int>(path.size()));
  }
  lease.path_ = std::move(path);
  lease.salt_ = claim.salt;
  HADAL_CHECK(Grow(lease, claim.num_pages));
  return hit;
}

bool PageCache::Grow(Lease& lease, int num_pages) {
  if (num_pages - std::ssize(lease.pages_) > num_available()) return false;
  const auto num_held = std::ssize(lease.pages_);
  while (std::ssize(lease.pages_) < num_pages) lease.pages_.push_back(TakePage());
  std::sort(lease.pages_.begin() + num_held, lease.pages_.end());  // See PagesInARow.
  return true;
}

void PageCache::Publish(Lease& lease, std::span<const int32_t> tokens, int num_computed) {
  if (!options_.reuse_prefixes) return;
  const int num_final = std::min<int>(num_computed, std::ssize(tokens) - options_.lookahead);
  for (int index = lease.num_shared(); index < num_final / kPageTokens; ++index) {
    const auto [entry, is_new] =
        nodes_.try_emplace(KeyOfNextPage(lease.path_, tokens, lease.salt_));
    Node& node = entry->second;
    if (is_new) {
      node = {.key = &entry->first,
              .id = ++last_id_,
              .parent = lease.path_.empty() ? nullptr : lease.path_.back()};
      if (node.parent != nullptr) ++node.parent->num_children;
    }
    Pin(node);
    if (node.on_device()) {
      pages_.Return(std::exchange(lease.pages_[index], node.page));
      lease.first_changed_ = std::min(lease.first_changed_, index);
    } else {
      PutOnDevice(node, lease.pages_[index]);
    }
    lease.path_.push_back(&node);
  }
}

void PageCache::Release(Lease& lease) {
  for (const int32_t page : lease.pages().subspan(lease.num_shared())) pages_.Return(page);
  for (Node* node : lease.path_) {
    node->priority = std::max(node->priority, page_clock_.OnUse(lease.num_shared()));
    if (--node->num_leases == 0) ++num_cached_;
    Requeue(*node);
  }
  lease = {};
}

void PageCache::Share(const Lease& lease, int num_pages, Lease& copy) {
  while (copy.num_shared() < num_pages) {
    Node* node = lease.path_.at(copy.num_shared());
    Pin(*node);
    copy.path_.push_back(node);
    copy.pages_.push_back(node->page);
  }
}

PageCache::Lease PageCache::SplitTail(Lease& lease) {
  Lease tail;
  tail.pages_ = {lease.pages_.at(lease.num_shared())};
  lease.pages_.erase(lease.pages_.begin() + lease.num_shared());
  return tail;
}

bool PageCache::SaveSnapshot(const Lease& lease, int slot) {
  Node& node = *lease.path_.back();
  if (node.snapshot != kNone) {
    RenewSnapshot(node, lease.num_shared());
    return false;
  }
  // The second try reuses memory that exists, in case the host refused to give more.
  for (const bool must_evict : {snapshots_.num_free() == 0, true}) {
    if (must_evict) {
      const auto victim = std::ranges::find_if(snapshot_owners_, [&](const auto& owner) {
        return !pinned_snapshots_.contains(owner.second->snapshot);
      });
      if (victim == snapshot_owners_.end()) return false;
      snapshot_clock_.OnEviction(victim->first);
      DropSnapshot(*victim->second);
    }
    const int32_t snapshot = snapshots_.Take();
    if (mover_.SaveSnapshot(slot, lease.num_shared() * kPageTokens, snapshot)) {
      node.snapshot = snapshot;
      RenewSnapshot(node, lease.num_shared());
      return true;
    }
    snapshots_.Return(snapshot);
  }
  return false;
}

void PageCache::DropSnapshot(const Lease& lease, int num_pages) {
  DropSnapshot(*lease.path_.at(num_pages - 1));
}

int PageCache::LatestSnapshot(const Lease& lease, int num_pages) {
  while (num_pages > 0 && lease.path_.at(num_pages - 1)->snapshot == kNone) --num_pages;
  return num_pages;
}

std::optional<int32_t> PageCache::PinSnapshot(const Lease& lease, int num_pages) {
  const int32_t snapshot = lease.path_.at(num_pages - 1)->snapshot;
  HADAL_CHECK(snapshot != kNone);
  if (!pinned_snapshots_.contains(snapshot) &&
      2 * std::ssize(pinned_snapshots_) >= options_.num_snapshots) {
    return std::nullopt;
  }
  ++pinned_snapshots_[snapshot].count;
  return snapshot;
}

void PageCache::UnpinSnapshot(int32_t snapshot) {
  Pins& pins = pinned_snapshots_.at(snapshot);
  if (--pins.count > 0) return;
  if (!pins.has_owner) snapshots_.Return(snapshot);
  pinned_snapshots_.erase(snapshot);
}

void PageCache::Flush() {
  while (!host_leaves_.empty() || !device_leaves_.empty()) {
    Forget(*(host_leaves_.empty() ? device_leaves_ : host_leaves_).begin()->second);
  }
}

PageCache::Key PageCache::KeyOfNextPage(const std::vector<Node*>& path,
                                        std::span<const int32_t> tokens,
                                        std::string_view salt) const {
  const auto page = tokens.subspan(path.size() * kPageTokens, kPageTokens + options_.lookahead);
  Key key = {path.empty() ? 0 : path.back()->id, {page.begin(), page.end()}};
  if (path.empty()) key.second.insert(key.second.end(), salt.begin(), salt.end());
  return key;
}

std::vector<PageCache::Node*> PageCache::Match(std::span<const int32_t> tokens,
                                               std::string_view salt, int max_tokens) {
  const int max_pages =
      std::min<int>(max_tokens, std::ssize(tokens) - options_.lookahead) / kPageTokens;
  std::vector<Node*> path;
  while (std::ssize(path) < max_pages) {
    const auto entry = nodes_.find(KeyOfNextPage(path, tokens, salt));
    if (entry == nodes_.end()) break;
    path.push_back(&entry->second);
  }
  return path;
}

int PageCache::MatchedTokens(std::span<const int32_t> tokens, std::string_view salt) {
  return static_cast<int>(Match(tokens, salt, std::ssize(tokens)).size()) * kPageTokens;
}

void PageCache::Pin(Node& node) {
  if (node.num_leases++ == 0 && node.on_device()) --num_cached_;
  Requeue(node);
}

// The node and its parent are pinned.
void PageCache::PutOnDevice(Node& node, int32_t page) {
  if (node.host_page != kNone) host_pages_.Return(std::exchange(node.host_page, kNone));
  node.page = page;
  if (node.parent != nullptr) ++node.parent->num_device_children;
}

// Puts the node in the queue that its state calls for, if any.
void PageCache::Requeue(Node& node) {
  device_leaves_.erase(node.priority);
  host_leaves_.erase(node.priority);
  if (node.num_leases > 0) return;
  if (node.on_device()) {
    if (node.num_device_children == 0) device_leaves_.emplace(node.priority, &node);
  } else if (node.num_children == 0) {
    host_leaves_.emplace(node.priority, &node);
  }
}

int32_t PageCache::TakePage() {
  if (pages_.num_free() == 0) {
    HADAL_CHECK(!device_leaves_.empty());
    Evict(*device_leaves_.begin()->second);
  }
  return pages_.Take();
}

void PageCache::Evict(Node& node) {
  page_clock_.OnEviction(node.priority);
  while (!TrySpill(node)) {
    // A node with children must stay in the tree, and then one of its descendants is a host leaf.
    const bool displaces = !host_leaves_.empty() &&
                           (node.num_children > 0 || host_leaves_.begin()->first < node.priority);
    if (!displaces) {
      Forget(node);
      return;
    }
    Forget(*host_leaves_.begin()->second);
  }
}

bool PageCache::TrySpill(Node& node) {
  if (host_pages_.num_free() == 0) return false;
  const int32_t host_page = host_pages_.Take();
  if (!mover_.SpillPage(node.page, host_page)) {
    host_pages_.Return(host_page);
    return false;
  }
  node.host_page = host_page;
  pages_.Return(std::exchange(node.page, kNone));
  --num_cached_;
  Requeue(node);
  if (node.parent != nullptr) {
    --node.parent->num_device_children;
    Requeue(*node.parent);
  }
  return true;
}

void PageCache::Forget(Node& node) {
  HADAL_CHECK(node.num_leases == 0 && node.num_children == 0);
  DropSnapshot(node);
  if (node.on_device()) {
    device_leaves_.erase(node.priority);
    pages_.Return(node.page);
    --num_cached_;
  } else {
    host_leaves_.erase(node.priority);
    host_pages_.Return(node.host_page);
  }
  if (node.parent != nullptr) {
    --node.parent->num_children;
    if (node.on_device()) --node.parent->num_device_children;
    Requeue(*node.parent);
  }
  nodes_.erase(nodes_.find(*node.key));
}

void PageCache::RenewSnapshot(Node& node, int num_pages) {
  snapshot_owners_.erase(node.snapshot_priority);
  node.snapshot_priority = snapshot_clock_.OnUse(num_pages);
  snapshot_owners_.emplace(node.snapshot_priority, &node);
}

void PageCache::DropSnapshot(Node& node) {
  if (node.snapshot == kNone) return;
  snapshot_owners_.erase(node.snapshot_priority);
  const int32_t snapshot = std::exchange(node.snapshot, kNone);
  if (const auto pinned = pinned_snapshots_.find(snapshot); pinned != pinned_snapshots_.end()) {
    pinned->second.has_owner = false;
  } else {
    snapshots_.Return(snapshot);
  }
}

void PageCache::Audit(std::span<const Lease* const> leases) const {
  std::set<int32_t> pages;
  std::set<int32_t> host_pages;
  std::set<int32_t> snapshots;
  std::map<const Node*, Node> counted;
  for (const Lease* lease : leases) {
    for (int i = 0; i < std::ssize(lease->pages_); ++i) {
      if (i < lease->num_shared()) {
        HADAL_CHECK(lease->path_[i]->page == lease->pages_[i]);
        ++counted[lease->path_[i]].num_leases;
      } else {
        HADAL_CHECK(pages.insert(lease->pages_[i]).second, "page {}", lease->pages_[i]);
      }
    }
  }
  for (const auto& [key, node] : nodes_) {
    HADAL_CHECK(node.on_device() ? pages.insert(node.page).second && node.host_page == kNone
                                 : host_pages.insert(node.host_page).second);
    HADAL_CHECK(node.snapshot == kNone || snapshots.insert(node.snapshot).second);
    ++counted[node.parent].num_children;
    if (!node.on_device()) continue;
    HADAL_CHECK(node.parent == nullptr || node.parent->on_device());
    ++counted[node.parent].num_device_children;
  }

  int num_cached = 0;
  for (const auto& [key, node] : nodes_) {
    const Node& count = counted[&node];
    HADAL_CHECK(node.num_leases == count.num_leases && node.num_children == count.num_children &&
                node.num_device_children == count.num_device_children);
    const bool cached = node.num_leases == 0 && node.on_device();
    const bool spilled = node.num_leases == 0 && !node.on_device();
    HADAL_CHECK(device_leaves_.contains(node.priority) ==
                (cached && node.num_device_children == 0));
    HADAL_CHECK(host_leaves_.contains(node.priority) == (spilled && node.num_children == 0));
    if (cached) ++num_cached;
  }
  HADAL_CHECK(num_cached == num_cached_);
  HADAL_CHECK(std::ssize(pages) == pages_.num_used(), "a page has leaked");
  HADAL_CHECK(std::ssize(host_pages) == host_pages_.num_used(), "a host page has leaked");
  HADAL_CHECK(snapshots.size() == snapshot_owners_.size());
  for (const auto& [snapshot, pins] : pinned_snapshots_) {
    HADAL_CHECK(snapshots.insert(snapshot).second != pins.has_owner);
  }
  HADAL_CHECK(std::ssize(snapshots) == snapshots_.num_used(), "a snapshot has leaked");
}

}  // namespace hadal
