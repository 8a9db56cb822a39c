// The expert store of the reference and CPU back ends: slots in memory, and the disk behind them.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/experts/tiers.h"
#include "backend/reference/dense.h"

namespace hadal {

class HostStore final : public ExpertStore {
 public:
  HostStore(Backend& backend, const ExpertStoreSpec& spec, experts::PackRows pack);

  // Brings in the groups that these rows visit, which are the op's from `first_row` on. The result
  // has an FFN of one group for each of those, until the next call. A visit to an expert that could
  // not be read is dropped. `guess` may call Prefetch, while the disk works.
  std::span<const Ffn> Fetch(int layer, int first_row, std::span<reference::Routing> routings,
                             const std::function<void(const Router& next)>& guess = {});
  void Prefetch(int layer, std::span<const int32_t> experts) { tiers_.Prefetch(layer, experts); }

  std::optional<ReadFailure> TakeFailure(uint32_t step) override {
    return tiers_.TakeFailure(step);
  }
  ExpertStats Stats() const override;
  int64_t BytesFromDisk() const override { return tiers_.DiskStats().bytes_from_disk; }
  std::string Describe() const override { return tiers_.DescribeStart(); }

 private:
  HostStore(Backend& backend, const ExpertStoreSpec& spec, experts::PackRows pack, int64_t bytes);

  Buffer memory_;
  experts::Tiers tiers_;
  uint32_t step_ = 0;
  int64_t hits_ = 0;
  std::vector<Ffn> found_;
};

}  // namespace hadal
