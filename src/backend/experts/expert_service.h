// The thread that answers a GPU's requests for experts (mailbox.h). It never calls the GPU's
// driver, so it cannot be held up by a call that waits for the GPU.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "backend/experts/cpu_experts.h"
#include "backend/experts/mailbox.h"
#include "backend/experts/tiers.h"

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
  // Borrows the tiers and the mailbox's memory. It times the CPU for a few milliseconds, on the
  // first layer's experts at `timed_places`.
  ExpertService(Tiers& tiers, const MailboxShape& shape, const Mailbox& mailbox, int num_threads,
                std::span<const int32_t> timed_places);
  ~ExpertService();

  std::string_view instruction_set() const { return cpu_.instruction_set(); }
  // For the first layer, without the link's.
  const TileCosts& costs() const { return costs_; }
  // From any thread: the CPU's bytes and seconds, and the link's part of the same experts.
  ExpertStats Stats() const;

  // A request from the host, while the GPU makes none. Its tiles all have places, and the mailbox
  // is the service's until AwaitAnswer returns.
  void Post(const Request& request);
  void AwaitAnswer() const;

 private:
  void MeasureCosts(const MailboxShape& shape, std::span<const int32_t> places);
  void Serve();
  void AnswerGpu();
  void AnswerUnlisted(const Request& request, std::span<Tile> tiles, std::span<Tiers::Need> needs);
  void Compute(const Request& request, std::span<const Tile> tiles, int first_channel);

  Tiers& tiers_;
  std::vector<PackedFfn> layers_;
  Mailbox mailbox_;
  CpuExperts cpu_;
  TileCosts costs_;
  std::atomic<int64_t> cpu_bytes_ = 0;
  std::atomic<int64_t> cpu_nanoseconds_ = 0;
  std::atomic<int64_t> link_bytes_ = 0;
  Request host_request_{};
  std::atomic<bool> host_waits_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace hadal::experts
