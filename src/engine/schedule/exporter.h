// Ships a sequence's pages to its sinks as they are published. It belongs to the scheduler.
//
// A sink that lags behind holds the pages that it still wants, also after the sequence has ended,
// but only until another sequence needs their memory.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "cache/page_cache.h"
#include "engine/schedule/sequence.h"
#include "engine/transfer/page_routes.h"

namespace hadal {

class Exporter {
 public:
  enum class Need { kToStart, kToGoOn };

  // Borrows both. Without a dock no sequence has sinks.
  Exporter(PageCache& cache, Dock* dock, int group) : cache_(cache), dock_(dock), group_(group) {}

  void Open(const Sequence& sequence, std::vector<std::shared_ptr<PageSink>> sinks);
  // The running sequence shares more pages.
  void Follow(const Sequence& sequence);
  // Before it gives up its lease, if it has one. Unless it has finished, it will be back.
  void Leave(const Sequence& sequence);

  // Enqueues copies. Their number is limited, but for those of `new_pages` that lie apart.
  void Pump(int new_pages = 0);
  // Gives up the oldest pages that only a sink holds. Returns whether there were any.
  bool GiveWay(Need need);
  // Pages that were published are wrong, so nothing that is held or on its way may arrive.
  void Spoil();

  int num_offers() const { return static_cast<int>(offers_.size()); }
  void AppendLeases(std::vector<const PageCache::Lease*>& leases) const;

 private:
  struct Snapshot {
    int num_pages = 0;
    int32_t index = 0;
  };

  // One sequence's pages, for one sink.
  struct Offer {
    RequestId id{};
    std::shared_ptr<PageSink> sink;
    PageCache::Lease lease;
    int next_page = 0;
    std::deque<Snapshot> snapshots;  // Pinned, and not yet shipped.
    int latest_snapshot = 0;
    bool closed = false;
  };

  using Offers = std::list<Offer>;

  void AddSnapshot(Offer& offer, int num_pages);
  void Close(Offer& offer);
  void Release(Offer& offer);
  // Returns whether the offer is over.
  bool Pump(Offer& offer, int& runs);
  void Ship(const Offer& offer, int buffer, Parcel parcel);
  Offers::iterator End(Offers::iterator offer);

  PageCache& cache_;
  Dock* dock_;
  int group_;
  Offers offers_;  // The oldest first.
  std::unordered_multimap<RequestId, Offer*> open_;
  int num_spoils_ = 0;
};

}  // namespace hadal
