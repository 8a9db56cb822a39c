// What a rank settles with the others, over its links, while it starts.
#pragma once

#include "engine/ranks/devices.h"
#include "engine/ranks/links.h"
#include "engine/run/rank.h"

namespace hadal {

class LinkedPeers final : public Peers {
 public:
  // Borrows both.
  LinkedPeers(RankLinks& links, const RankDevices& devices) : links_(links), devices_(devices) {}

  int rank() const override { return links_.rank(); }
  std::unique_ptr<Communicator> Connect(const EngineOptions& options, Backend& backend) override;
  void RequireSameModel(const Model& model) override;
  void AgreeOnLeast(std::span<int* const> values) override;
  std::vector<RankShare> GatherShares(const RankShare& own) override;
  void CheckAlive() override;
  void AwaitAll() override { links_.Share(); }

 private:
  void RequireAlike(const std::string& settings) const;

  RankLinks& links_;
  const RankDevices& devices_;
};

}  // namespace hadal
