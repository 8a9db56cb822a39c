// Keeps a GPU and its expert store in step, on side streams, while the GPU computes. A round sends
// the table and the costs up and brings the counts down; between rounds, experts are copied.
#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <vector>

#include "backend/backend.h"
#include "backend/experts/tiers.h"
#include "backend/gpu/core/event.h"
#include "backend/gpu/offload/hand_over.h"

namespace hadal::gpu {

class Mover {
 public:
  // Borrows `tiers`. `costs` are those measured at the start.
  Mover(Backend& backend, experts::Tiers& tiers, const PlacementOptions& options,
        const experts::TileCosts& costs);

  // The parts of a layer's hand-over that are this object's memory.
  HandOver Describe(int layer, bool posts) const;

  // Does not wait.
  void Poll();
  // Waits for the copies that are running.
  void FinishCopies();
  // Every op that starts after this returns follows the latest table.
  void SendTable();

  // As of the latest round. Its host hits include the disk's.
  const ExpertStats& stats() const { return stats_; }
  double MissSecondsPerToken() const;

 private:
  static constexpr int kCopiesAtOnce = 3;  // In each direction: as long as some rounds.

  // Either is followed by a word for each expert.
  struct alignas(128) Upload {
    experts::TileCosts costs;
  };
  struct alignas(128) Download {
    StoreCounters counters;
  };
  struct Lane {
    CopyStream stream;
    std::array<CudaEvent, kCopiesAtOnce> done;
    std::deque<experts::Tiers::Copy> copies;
    size_t num_finished = 0;

    CudaEvent& EventOf(size_t index) { return done[(num_finished + index) % done.size()]; }
    int room() const { return kCopiesAtOnce - static_cast<int>(copies.size()); }
  };

  void BeginRound();
  void EndRound();
  void Learn(const StoreCounters& now);
  void CollectCopies();
  void StartCopies();

  experts::Tiers& tiers_;
  PlacementOptions options_;
  experts::TileCosts costs_;
  float measured_link_seconds_;
  size_t words_bytes_;
  Buffer upload_, download_;  // On the host.
  Buffer device_upload_, device_download_;
  CopyStream rounds_;
  CudaEvent round_done_;
  bool in_round_ = false;
  std::chrono::steady_clock::time_point next_round_;
  uint64_t sent_version_ = UINT64_MAX;
  // A version of the table, and the count of ops at which no op follows an older one.
  std::deque<std::pair<uint64_t, uint32_t>> graces_;
  StoreCounters seen_{};
  std::vector<uint32_t> seen_uses_;
  Lane up_, down_;
  int moves_allowed_ = 0;
  double recent_misses_ = 0, recent_tokens_ = 0;
  ExpertStats stats_;
};

}  // namespace hadal::gpu
