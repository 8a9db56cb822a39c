// All ranks but the first, as the driver sees them. This starts them, and turns what the driver
// asks of its own rank into orders for them.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "engine/ranks/devices.h"
#include "engine/ranks/links.h"
#include "engine/ranks/orders.h"
#include "engine/ranks/processes.h"
#include "engine/run/rank.h"

namespace hadal {

class Followers {
 public:
  // Borrows `devices` and `first`. Returns once all machines have arrived.
  Followers(EngineOptions options, const RankDevices& devices, Rank& first);

  RankLinks& links() { return *links_; }
  // Reaches all of a group's ranks, the first included.
  CacheMover& mover(int group) { return moves_[group]; }

  // `steps` has one for each group.
  void Launch(std::span<const Step> steps);
  // The first group has `first`, and `fill` makes the masks of each other one.
  void Resume(const SampleMasks& first, std::span<const int> num_samples,
              const std::function<void(size_t group, SampleMasks& masks)>& fill);
  void AskForOutputs();
  // Given the first rank's, adds those of the other groups. They last until the next call.
  void AppendOutputs(std::vector<StepOutput>& outputs);
  void CountExperts(bool enabled);
  // Returns when all have made the moves so far.
  void ConfirmMoves();
  void Stop();

 private:
  int group_size() const { return parallel_.tp_size / parallel_.dp_size; }
  std::vector<WireWriter> BeginOrders(OrderKind kind);
  void Send(const std::vector<WireWriter>& orders);

  ParallelOptions parallel_;
  Rank& first_;
  // These two wait for the other ranks, which end when the links close.
  std::vector<std::jthread> threads_;
  RankProcesses processes_;
  std::optional<RankLinks> links_;
  std::optional<RankLinks::TimeLimit> step_limit_;
  std::deque<MoveRecorder> moves_;
  std::deque<OutputSizes> in_flight_;  // Of the first group.
  std::deque<ReceivedOutput> outputs_;
  std::vector<uint32_t> mask_words_;
};

}  // namespace hadal
