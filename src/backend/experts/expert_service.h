// The thread that answers a GPU's requests for experts (mailbox.h). It never calls the GPU's
// driver, so it cannot be held up by a call that waits for the GPU.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>
#include <thread>
#include <vector>

#include "backend/expert_placement.h"
#include "backend/experts/cpu_experts.h"
#include "backend/experts/mailbox.h"

namespace hadal::experts {

struct MailboxShape {
  int max_tokens = 0;
  int max_rows = 0;
  int d = 0;

  size_t bytes() const;
  // `memory` has bytes() zeros, on a 128-byte boundary.
  Mailbox Place(std::byte* memory) const;
};

class ExpertService {
 public:
  // Borrows the weights and the mailbox's memory. Takes a few milliseconds to time the CPU.
  ExpertService(std::vector<PackedFfn> layers, const MailboxShape& shape, const Mailbox& mailbox,
                int num_threads);
  ~ExpertService();

  std::string_view instruction_set() const { return cpu_.instruction_set(); }
  // For the first layer, without the link's.
  const TileCosts& costs() const { return costs_; }
  // From any thread. Without the swaps.
  HostExpertStats Stats() const;

 private:
  void MeasureCosts(const MailboxShape& shape);
  void Serve();
  void Answer();

  std::vector<PackedFfn> layers_;
  Mailbox mailbox_;
  CpuExperts cpu_;
  TileCosts costs_;
  std::atomic<int64_t> cpu_bytes_ = 0;
  std::atomic<int64_t> cpu_nanoseconds_ = 0;
  std::atomic<int64_t> link_bytes_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace hadal::experts
