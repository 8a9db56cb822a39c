// Fills the first pages of sequences that have just got their slots, from their sources. What does
// not come is computed. It belongs to the scheduler.
#pragma once

#include <vector>

#include "cache/page_cache.h"
#include "engine/engine.h"
#include "engine/schedule/publisher.h"
#include "engine/schedule/sequence.h"
#include "engine/transfer/page_routes.h"

namespace hadal {

class Importer {
 public:
  struct Loaded {
    Sequence* sequence = nullptr;
    int cached_tokens = 0;
  };

  // Borrows the first three. Without a dock no sequence has a source.
  Importer(PageCache& cache, Publisher& publisher, Dock* dock, int group)
      : cache_(cache), publisher_(publisher), dock_(dock), group_(group) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  static int TokensOnOffer(const Sequence& sequence);
  // Then the waiting sequence will soon find those pages in the tree.
  bool IsLoadingPrefixOf(const Sequence& sequence) const;

  // For one that has just been admitted. Returns whether it now has a load.
  bool Start(Sequence& sequence, int max_reused_tokens);
  // Enqueues what has come. Returns the sequences whose loads have ended, and counts their tokens.
  std::vector<Loaded> Land(EngineStats& totals);
  // Before it gives up its lease.
  void Leave(Sequence& sequence);

  int num_loads() const { return static_cast<int>(loads_.size()); }

 private:
  struct Loading {
    Sequence* sequence = nullptr;
    std::shared_ptr<Load> load;
    bool is_cache = false;
  };

  PageCache& cache_;
  Publisher& publisher_;
  Dock* dock_;
  int group_;
  std::vector<Loading> loads_;
};

}  // namespace hadal
