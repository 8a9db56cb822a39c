// The GPU back end's experts in host memory: which are where, and the feed-forward op over them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/experts/expert_service.h"
#include "backend/experts/swap_policy.h"
#include "backend/gpu/gemm/feed_forward.h"
#include "backend/gpu/offload/hand_over.h"
#include "backend/gpu/offload/staging.h"

namespace hadal::gpu {

class HostExperts final : public ExpertPlacement {
 public:
  // `stream` is the back end's.
  HostExperts(Backend& backend, Stream& stream, std::span<const SplitExperts> layers,
              const PlacementOptions& options);
  ~HostExperts() override;

  void Rebalance() override;
  HostExpertStats Stats() const override;
  double MeasureHostBandwidth(int num_threads) const override;
  std::string Describe() const override;

  // The op, for one of this object's layers.
  void FeedForward(const FeedForwardArgs& args);
  // Takes the scratch that the op takes, under Stream::MeasureScratch.
  static void Measure(Stream& stream, const FeedForwardArgs& args);

 private:
  float MeasureLinkSeconds(Backend& backend);
  void UploadGroups();
  void ShareWithCpu(Mixture& mixture, HandOverArgs args, const Ffn& host_experts);
  void RunStaged(const Mixture& mixture, const TileSplit& split, const Ffn& host_experts);

  Stream& stream_;
  PlacementOptions options_;
  std::vector<SplitExperts> layers_;
  Staging staging_;

  experts::SwapPolicy policy_;
  size_t table_bytes_;
  // The policy's tables, each on the device and on its way there or back.
  Buffer groups_, groups_staging_, counts_, counts_staging_;
  std::unique_ptr<Event> counted_;
  int64_t num_steps_ = 0;
  int64_t num_swaps_ = 0;

  experts::MailboxShape mailbox_shape_;
  Buffer mailbox_, hand_over_state_;
  experts::TileCosts costs_;
  std::optional<experts::ExpertService> service_;  // Unless the device does all the work.
};

}  // namespace hadal::gpu
