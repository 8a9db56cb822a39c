// The caches that a model's layers declare. The engine owns their memory and binds it later.
#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "backend/batch.h"
#include "model/plan.h"

namespace hadal {

struct PoolDeclaration {
  std::string name;
  CacheFormat format = CacheFormat::kF32;
  int width = 0;
  int ratio = 1;  // This and the rest are as in PoolPlan.
  int top_k = 0;
  bool drafter = false;
  int ways = 1;
  int part = 0;
};

struct RingDeclaration {
  std::string name;
  CacheFormat format = CacheFormat::kF32;
  int width = 0;
  int history = 0;  // This and the next two are as in RingPlan.
  int group = 1;
  bool drafter = false;
};

class CacheTable {
 public:
  // The results live as long as the table, and Bind fills in their addresses.
  const PagedCache* Pool(const PoolDeclaration& pool);
  const RingCache* Ring(const RingDeclaration& ring);
  // Notes that one more layer reads a pool.
  const PagedCache* Share(const PagedCache* pool);

  // One address for each declaration, in their order.
  void Bind(std::span<void* const> pools, std::span<void* const> rings);

  const std::vector<PoolPlan>& pool_plans() const { return pool_plans_; }
  const std::vector<RingPlan>& ring_plans() const { return ring_plans_; }

 private:
  std::deque<PagedCache> pools_;
  std::deque<RingCache> rings_;
  std::vector<PoolPlan> pool_plans_;
  std::vector<RingPlan> ring_plans_;
};

}  // namespace hadal
