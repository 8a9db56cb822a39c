// Gives the prefix cache what running sequences have computed, and decides where it gets snapshots
// of their rings. It belongs to the scheduler.
#pragma once

#include <array>

#include "cache/page_cache.h"
#include "engine/schedule/exporter.h"
#include "engine/schedule/sequence.h"

namespace hadal {

class Publisher {
 public:
  // Borrows both.
  Publisher(PageCache& cache, Exporter& exporter) : cache_(cache), exporter_(exporter) {}

  // Where the sequence's next chunk, of at most `budget` tokens, should end.
  int ChunkEnd(const Sequence& sequence, int budget) const;
  // For its next chunk, as in RowNotes.
  int NeededFrom(const Sequence& sequence) const;
  // Once a chunk that ends where the sequence now is has been launched.
  void PublishChunk(Sequence& sequence, int num_tokens);
  void Publish(Sequence& sequence, int num_computed);

 private:
  std::array<int, 3> SnapshotPositions(const RunningState& running) const;
  void TakeSnapshot(Sequence& sequence);

  PageCache& cache_;
  Exporter& exporter_;
};

}  // namespace hadal
