#include "engine/schedule/slots.h"

#include <algorithm>

#include "backend/batch.h"

namespace hadal {
namespace {

// Each keeps a slot's rings from being lent to experts, and its page outlasts the tree's.
constexpr int kMostTails = 4;
constexpr int kPagesForEachTail = 32;

}  // namespace

Slots::Slots(PageCache& cache, int count) : cache_(cache), pool_(kIdleSlot + 1, count) {}

std::optional<PageCache::Hit> Slots::Enter(Sequence& sequence, PageCache::Claim claim) {
  const auto tail = std::ranges::find_if(tails_, [&](const Tail& one) {
    return std::ssize(one.tokens) - 1 <= claim.max_reused_tokens && one.salt == claim.salt &&
           std::ranges::equal(one.tokens, claim.tokens.first(one.tokens.size()));
  });
  const bool has_tail = tail != tails_.end();
  if (has_tail) {
    claim.slot = tail->slot;
    claim.tokens_in_slot = static_cast<int>(tail->tokens.size()) - 1;
    claim.tail = &tail->page;
  } else {
    if (pool_.num_free() == 0) Drop(tails_.begin());
    claim.slot = pool_.Take();
  }
  const std::optional<PageCache::Hit> hit = cache_.Acquire(sequence.running.lease, claim);
  if (has_tail) {
    cache_.Release(tail->page);
    tails_.erase(tail);
  }
  if (hit) {
    sequence.running.slot = claim.slot;
    return hit;
  }
  pool_.Return(claim.slot);
  claim.tail = nullptr;
  return DropTails() || has_tail ? Enter(sequence, claim) : std::nullopt;
}

void Slots::Leave(Sequence& sequence, bool keeps_tail) {
  RunningState& running = sequence.running;
  if (keeps_tail && cache_.options().reuse_prefixes &&
      sequence.length() - 1 > running.lease.num_shared() * kPageTokens) {
    const int most = std::clamp(cache_.options().num_pages / kPagesForEachTail, 1, kMostTails);
    if (num_tails() == most) Drop(tails_.begin());
    tails_.push_back({running.slot, sequence.tokens(), sequence.request().cache_salt,
                      PageCache::SplitTail(running.lease)});
  } else {
    pool_.Return(running.slot);
  }
  cache_.Release(running.lease);
}

bool Slots::DropTails() {
  const bool any = !tails_.empty();
  while (!tails_.empty()) Drop(tails_.begin());
  return any;
}

std::vector<const PageCache::Lease*> Slots::TailLeases() const {
  std::vector<const PageCache::Lease*> leases;
  leases.reserve(tails_.size());
  for (const Tail& tail : tails_) leases.push_back(&tail.page);
  return leases;
}

void Slots::Drop(const std::deque<Tail>::iterator& tail) {
  cache_.Release(tail->page);
  pool_.Return(tail->slot);
  tails_.erase(tail);
}

}  // namespace hadal
