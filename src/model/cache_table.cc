#include "model/cache_table.h"

#include "backend/ring_order.h"
#include "base/error.h"

namespace hadal {

const PagedCache* CacheTable::Pool(const PoolDeclaration& pool) {
  pools_.push_back({.format = pool.format, .width = pool.width, .ratio = pool.ratio});
  pool_plans_.push_back({.name = pool.name,
                         .format = pool.format,
                         .page_bytes = pools_.back().page_bytes(),
                         .entry_bytes = EntryBytes(pool.format, pool.width),
                         .ratio = pool.ratio,
                         .top_k = pool.top_k,
                         .drafter = pool.drafter,
                         .ways = pool.ways,
                         .part = pool.part});
  return &pools_.back();
}

const RingCache* CacheTable::Ring(const RingDeclaration& ring) {
  const int edge_rows = RingOrder::EdgeRowsFor(ring.group);
  const int slack = ring.history > edge_rows ? kEdgeSlack : kRingSlack;
  const int capacity = ring.history + ring.group + slack + RingOrder::kEdges * edge_rows;
  rings_.push_back({.format = ring.format, .width = ring.width, .capacity = capacity});
  ring_plans_.push_back({.name = ring.name,
                         .format = ring.format,
                         .entry_bytes = EntryBytes(ring.format, ring.width),
                         .capacity = capacity,
                         .edge_rows = edge_rows,
                         .history = ring.history,
                         .group = ring.group,
                         .drafter = ring.drafter});
  return &rings_.back();
}

const PagedCache* CacheTable::Share(const PagedCache* pool) {
  for (size_t i = 0; i < pools_.size(); ++i) {
    if (&pools_[i] == pool) ++pool_plans_[i].readers;
  }
  return pool;
}

void CacheTable::Bind(std::span<void* const> pools, std::span<void* const> rings) {
  HADAL_CHECK(pools.size() == pools_.size() && rings.size() == rings_.size(),
              "{} pools and {} rings", pools.size(), rings.size());
  for (size_t i = 0; i < pools.size(); ++i) pools_[i].data = pools[i];
  for (size_t i = 0; i < rings.size(); ++i) rings_[i].data = rings[i];
}

}  // namespace hadal
