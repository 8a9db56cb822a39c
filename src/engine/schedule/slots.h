// Hands out slots. The latest few sequences that ended leave their last page and their rings in
// theirs, so that a conversation's next turn can begin where the reply ended, and not at the edge
// of a page. It belongs to the scheduler.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "cache/index_pool.h"
#include "cache/page_cache.h"
#include "engine/schedule/sequence.h"

namespace hadal {

class Slots {
 public:
  // Borrows the cache.
  Slots(PageCache& cache, int count);

  // With those that hold a tail.
  int num_free() const { return pool_.num_free() + num_tails(); }
  int num_tails() const { return static_cast<int>(tails_.size()); }

  // Gives the sequence a slot and the pages of the claim, or else neither.
  std::optional<PageCache::Hit> Enter(Sequence& sequence, PageCache::Claim claim);
  // Takes them back. With `keeps_tail`, all its tokens but the last have been computed and
  // published, and its rings still reach back to there.
  void Leave(Sequence& sequence, bool keeps_tail);

  // Frees the tails' pages. Returns whether there were any.
  bool DropTails();
  std::vector<const PageCache::Lease*> TailLeases() const;

 private:
  struct Tail {
    int slot = 0;
    std::vector<int32_t> tokens;
    std::string salt;
    PageCache::Lease page;
  };

  void Drop(const std::deque<Tail>::iterator& tail);

  PageCache& cache_;
  IndexPool pool_;
  std::deque<Tail> tails_;  // The oldest first.
};

}  // namespace hadal
