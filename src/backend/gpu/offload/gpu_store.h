// The GPU back end's expert store, and the feed-forward op over it.
#pragma once

#include <optional>
#include <string>

#include "backend/backend.h"
#include "backend/experts/expert_service.h"
#include "backend/gpu/offload/mover.h"
#include "backend/gpu/offload/staged_experts.h"

namespace hadal::gpu {

class GpuStore final : public ExpertStore {
 public:
  // `stream` is the back end's. `node` is the NUMA node that its memory and threads keep to.
  GpuStore(Backend& backend, Stream& stream, const ExpertStoreSpec& spec, std::optional<int> node);
  ~GpuStore() override;

  void FeedForward(const FeedForwardArgs& args);

  void Poll() override;
  void Reclaim(MemoryRanges ranges) override;
  void Lend(MemoryRanges ranges) override;
  std::optional<ReadFailure> TakeFailure(uint32_t step) override {
    return tiers_.TakeFailure(step);
  }
  ExpertStats Stats() const override;
  int64_t BytesFromDisk() const override { return tiers_.DiskStats().bytes_from_disk; }
  double MissSecondsPerToken() const override { return mover_->MissSecondsPerToken(); }
  double MeasureHostBandwidth(int num_threads) const override;
  std::string Describe() const override;

 private:
  // A layer's room in `guesses_`.
  static constexpr int kGuessedTokens = 8;
  static constexpr int kGuessWords = kGuessedTokens * kMaxExpertsPerToken;

  float MeasureLinkSeconds(Backend& backend) const;
  int32_t* GuessesOf(int layer) const;

  Stream& stream_;
  int64_t host_bytes_;
  Buffer device_, host_;
  experts::Tiers tiers_;
  Buffer mailbox_memory_;
  experts::Mailbox mailbox_;
  Buffer guesses_;  // Host memory: what each layer's router chose for the layer before's input.
  int num_threads_ = 0;
  experts::TileCosts costs_;
  std::optional<experts::ExpertService> service_;  // Unless the device does all the work.
  std::optional<Mover> mover_;
  std::optional<StagedExperts> staged_;
  bool has_claims_ = false;  // Of a prompt. Without the disk, no decode step would end them.
};

}  // namespace hadal::gpu
