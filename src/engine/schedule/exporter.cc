#include "engine/schedule/exporter.h"

#include <algorithm>
#include <utility>

namespace hadal {
namespace {

// Each costs the engine's thread, and then the device, a few microseconds.
constexpr int kMostCopiesInAPump = 512;

}  // namespace

void Exporter::Open(const Sequence& sequence, std::vector<std::shared_ptr<PageSink>> sinks) {
  for (std::shared_ptr<PageSink>& sink : sinks) {
    offers_.push_back({.id = sequence.id(), .sink = std::move(sink)});
    open_.emplace(sequence.id(), &offers_.back());
  }
}

void Exporter::Follow(const Sequence& sequence) {
  const RunningState& running = sequence.running;
  for (auto [entry, end] = open_.equal_range(sequence.id()); entry != end; ++entry) {
    Offer& offer = *entry->second;
    if (offer.closed) continue;
    const PageSink::Facts& facts = offer.sink->facts();
    const int num_pages = std::min(running.lease.num_shared(), facts.most_pages);
    cache_.Share(running.lease, num_pages, offer.lease);
    offer.sink->Follow(sequence.tokens());
    if (num_pages == facts.most_pages) {
      Close(offer);
    } else if (facts.takes_every_snapshot && running.kept_snapshot == num_pages * kPageTokens) {
      AddSnapshot(offer, num_pages);
    }
  }
}

void Exporter::Leave(const Sequence& sequence) {
  for (auto [entry, end] = open_.equal_range(sequence.id()); entry != end; ++entry) {
    Offer& offer = *entry->second;
    if (offer.closed) continue;
    sequence.finished() ? Close(offer) : Release(offer);
  }
  if (sequence.finished()) open_.erase(sequence.id());
}

void Exporter::AddSnapshot(Offer& offer, int num_pages) {
  if (cache_.options().num_snapshots == 0) return;
  const int latest = PageCache::LatestSnapshot(offer.lease, num_pages);
  if (latest <= offer.latest_snapshot) return;
  std::optional<int32_t> index = cache_.PinSnapshot(offer.lease, latest);
  if (!index && !offer.snapshots.empty()) {
    // The later one is worth more.
    cache_.UnpinSnapshot(offer.snapshots.back().index);
    offer.snapshots.pop_back();
    index = cache_.PinSnapshot(offer.lease, latest);
  }
  if (!index) return;
  offer.snapshots.push_back({latest, *index});
  offer.latest_snapshot = latest;
}

void Exporter::Close(Offer& offer) {
  AddSnapshot(offer, offer.lease.num_shared());
  offer.closed = true;
  offer.sink->Close();
}

// Snapshots whose pages have all been shipped can still follow them.
void Exporter::Release(Offer& offer) {
  cache_.Release(offer.lease);
  while (!offer.snapshots.empty() && offer.snapshots.back().num_pages > offer.next_page) {
    cache_.UnpinSnapshot(offer.snapshots.back().index);
    offer.snapshots.pop_back();
    offer.latest_snapshot = offer.next_page;
  }
}

void Exporter::Pump(int new_pages) {
  if (offers_.empty()) return;
  const int num_pools = static_cast<int>(dock_->staging().layout().pools.size());
  int runs = std::max(kMostCopiesInAPump / std::max(num_pools, 1), 1) + new_pages;
  for (auto offer = offers_.begin(); offer != offers_.end();) {
    offer = Pump(*offer, runs) ? End(offer) : std::next(offer);
  }
}

bool Exporter::Pump(Offer& offer, int& runs) {
  const PageSink::Demand demand = offer.sink->demand();
  if (demand.state != PageSink::Demand::kNow) return demand.state == PageSink::Demand::kOver;
  for (;;) {
    const int first = std::max(offer.next_page, demand.first_page);
    const bool has_snapshot = !offer.snapshots.empty();
    const int end = has_snapshot ? offer.snapshots.front().num_pages : offer.lease.num_shared();
    if (first >= end && !has_snapshot) return offer.closed;
    const std::optional<int> buffer =
        first < end && runs == 0 ? std::nullopt : dock_->TryTake(offer.sink->facts().lane);
    if (!buffer) return false;

    if (first >= end) {
      const int32_t index = offer.snapshots.front().index;
      offer.snapshots.pop_front();
      cache_.mover().ExportSnapshot(index, *buffer);
      dock_->AfterReturn(*buffer, [this, index] { cache_.UnpinSnapshot(index); });
      Ship(offer, *buffer, {.first_page = end});
      continue;
    }
    const std::span<const int32_t> pages =
        offer.lease.pages().subspan(first, std::min(end - first, dock_->plan().num_pages));
    int count = 0;
    for (; count < std::ssize(pages) && runs > 0; --runs)
      count += PagesInARow(pages.subspan(count));
    cache_.mover().ExportPages(pages.first(count), *buffer);
    Ship(offer, *buffer, {first, count});
    offer.next_page = first + count;
  }
}

// By the time that the copies are done, it is known whether the steps before them failed.
void Exporter::Ship(const Offer& offer, int buffer, Parcel parcel) {
  dock_->AfterCopies(&cache_.mover(), buffer,
                     [this, sink = offer.sink, buffer, parcel, num_spoils = num_spoils_] {
                       auto shipment = std::make_shared<Shipment>(*dock_, group_, buffer, parcel);
                       if (num_spoils == num_spoils_) sink->Take(std::move(shipment));
                     });
}

Exporter::Offers::iterator Exporter::End(Offers::iterator offer) {
  cache_.Release(offer->lease);
  for (const Snapshot& snapshot : offer->snapshots) cache_.UnpinSnapshot(snapshot.index);
  dock_->AfterCopies(nullptr, 0, [sink = offer->sink] { sink->End(); });
  for (auto [entry, end] = open_.equal_range(offer->id); entry != end; ++entry) {
    if (entry->second != &*offer) continue;
    open_.erase(entry);
    break;
  }
  return offers_.erase(offer);
}

bool Exporter::GiveWay(Need need) {
  for (Offer& offer : offers_) {
    if (!offer.closed || offer.lease.num_shared() == 0) continue;
    if (need == Need::kToStart && offer.sink->demand().is_urgent) continue;
    Release(offer);
    return true;
  }
  return false;
}

void Exporter::Spoil() {
  ++num_spoils_;
  while (!offers_.empty()) End(offers_.begin());
}

void Exporter::AppendLeases(std::vector<const PageCache::Lease*>& leases) const {
  for (const Offer& offer : offers_) leases.push_back(&offer.lease);
}

}  // namespace hadal
