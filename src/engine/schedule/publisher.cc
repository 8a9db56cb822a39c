#include "engine/schedule/publisher.h"

#include <algorithm>
#include <utility>

#include "model/plan.h"

namespace hadal {
namespace {

// Whether rings that have seen `length` tokens can still go on from a page's edge.
bool RingsReach(int edge, int length) { return length + kMaxDecodeRows <= edge + kEdgeSlack; }

}  // namespace

// Rings hold only their latest positions, so a chunk must end within about a page of a wanted
// snapshot.
int Publisher::ChunkEnd(const Sequence& sequence, int budget) const {
  const RunningState& running = sequence.running;
  const int begin = running.num_computed;
  int end = begin + std::min(budget, running.prefill_end - begin);
  if (cache_.options().num_snapshots == 0) return end;

  for (const int wanted : SnapshotPositions(running)) {
    if (wanted > begin && !RingsReach(wanted, end)) end = std::min(end, wanted);
  }
  return end;
}

int Publisher::NeededFrom(const Sequence& sequence) const {
  const RunningState& running = sequence.running;
  const auto [first_unscored, end_unscored] = sequence.UnscoredPositions();
  if (first_unscored < end_unscored) return running.needed_from;
  int nearest = running.prefill_end;
  for (const int wanted : SnapshotPositions(running)) {
    if (wanted > running.num_computed && cache_.options().num_snapshots > 0) {
      nearest = std::min(nearest, wanted);
    }
  }
  return nearest;
}

// The snapshots that stay: where two prompts part, at the end of the prompt, and at intervals.
std::array<int, 3> Publisher::SnapshotPositions(const RunningState& running) const {
  // The same prompt resumes before its last token, whose logits it needs.
  const int prompt_end = (running.prefill_end - 1) / kPageTokens * kPageTokens;
  return {running.branch_point, prompt_end,
          running.kept_snapshot + cache_.options().snapshot_interval};
}

// A snapshot is of the end of what is published, so those that the chunk has passed come first.
void Publisher::PublishChunk(Sequence& sequence, int num_tokens) {
  const int end = sequence.running.num_computed;
  std::array wanted = SnapshotPositions(sequence.running);
  std::ranges::sort(wanted);
  for (const int edge : wanted) {
    if (edge > end - num_tokens && edge < end) Publish(sequence, edge);
  }
  Publish(sequence, end);
}

void Publisher::Publish(Sequence& sequence, int num_computed) {
  RunningState& running = sequence.running;
  const int num_shared = running.lease.num_shared();
  cache_.Publish(running.lease, sequence.tokens(), num_computed);
  if (running.lease.num_shared() == num_shared) return;
  if (cache_.options().num_snapshots > 0) TakeSnapshot(sequence);
  exporter_.Follow(sequence);
}

// Called when a sequence has passed a page edge. Beside those that stay, one snapshot follows the
// sequence, so that a retry or the next turn of a conversation can resume near its end.
void Publisher::TakeSnapshot(Sequence& sequence) {
  RunningState& running = sequence.running;
  const int edge = running.lease.num_shared() * kPageTokens;
  if (!RingsReach(edge, running.length_bound()) || edge < running.needed_from) return;

  if (const int previous = std::exchange(running.moving_snapshot, 0); previous > 0) {
    cache_.DropSnapshot(running.lease, previous / kPageTokens);
  }
  const bool is_new = cache_.SaveSnapshot(running.lease, running.slot);
  if (std::ranges::count(SnapshotPositions(running), edge) > 0) {
    running.kept_snapshot = edge;
  } else if (is_new) {
    running.moving_snapshot = edge;
  }
}

}  // namespace hadal
