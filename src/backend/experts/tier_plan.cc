#include <algorithm>

#include "backend/expert_store.h"

namespace hadal {
namespace {

// A driver pins whole pages, and none twice.
constexpr int64_t kSlotPageBytes = 4096;

template <typename Count>
int64_t BytesOfSlots(const TierPlan& plan, const Count& count) {
  int64_t bytes = 0;
  for (const TierSlots& slots : plan.sizes) bytes += std::invoke(count, slots) * slots.expert_bytes;
  return bytes;
}

// Beside those that the device lacks, the host needs room for some that are on their way down.
int HostSlotsForAll(const TierSlots& slots) {
  return std::max(slots.num_experts - slots.device + 2 * slots.reserve, 1);
}

// An op must find room for every expert of its layer. A layer of each size's own slots wastes
// nothing, since they keep what was read. But many sizes then need much memory, and the rare ones
// get more than their share. They share an overflow instead if that costs less, or alone fits.
void SetLeastWithDisk(int64_t host_bytes, TierPlan& plan) {
  constexpr int kSlotsForArrivals = 2;
  const double even_share = static_cast<double>(host_bytes) / plan.HostBytes();
  TierPlan shared = plan;
  double excess_bytes = 0;
  for (TierSlots& slots : plan.sizes) {
    const int least = std::min(slots.host, slots.layer_experts + kSlotsForArrivals);
    excess_bytes += std::max(least - even_share * slots.host, 0.0) * slots.expert_bytes;
    slots.host = least;
  }
  for (TierSlots& slots : shared.sizes) {
    slots.host = std::min(slots.host, 1 + kSlotsForArrivals);
    shared.overflow_bytes =
        std::max(shared.overflow_bytes, slots.layer_experts * slots.expert_bytes);
  }
  const bool pays = plan.HostBytes() > host_bytes || excess_bytes > shared.overflow_bytes;
  if (pays && shared.HostBytes() < plan.HostBytes()) plan = shared;
}

}  // namespace

int64_t ExpertSlotBytes(const Ffn& experts,
                        const std::function<size_t(const MatrixShape&)>& matrix_bytes) {
  size_t bytes = 0;
  for (Matrix Ffn::* const member : kFfnMembers) {
    MatrixShape shape = (experts.*member).shape;
    shape.groups = 1;
    bytes += RoundUp(matrix_bytes(shape), kBufferAlignment);
  }
  return RoundUp(static_cast<int64_t>(bytes), kSlotPageBytes);
}

int TierSlots::on_disk() const {
  return disk ? std::max(num_experts - device + reserve - host, 0) : 0;
}

int64_t TierPlan::ExpertBytes() const { return BytesOfSlots(*this, &TierSlots::num_experts); }
int64_t TierPlan::DeviceBytes() const { return BytesOfSlots(*this, &TierSlots::device); }
int64_t TierPlan::HostBytes() const {
  return overflow_bytes + BytesOfSlots(*this, &TierSlots::host);
}
int64_t TierPlan::DiskBytes() const { return BytesOfSlots(*this, &TierSlots::on_disk); }
bool TierPlan::UsesDisk() const { return std::ranges::any_of(sizes, &TierSlots::disk); }

std::vector<int64_t> TierPlan::HostPieces(int64_t most_bytes) const {
  std::vector<int64_t> pieces;
  for (const TierSlots& slots : sizes) {
    for (int slot = 0; slot < slots.host; ++slot) {
      if (pieces.empty() || pieces.back() + slots.expert_bytes > most_bytes) pieces.push_back(0);
      pieces.back() += slots.expert_bytes;
    }
  }
  if (overflow_bytes > 0) pieces.insert(pieces.begin(), overflow_bytes);
  return pieces;
}

// Every size gets the same share of each tier.
TierPlan PlanTiers(std::span<const StoredLayer> layers, const TierBudget& budget) {
  constexpr int kMostReserved = 16;
  TierPlan plan;
  for (const StoredLayer& layer : layers) {
    auto size = std::ranges::find(plan.sizes, layer.expert_bytes, &TierSlots::expert_bytes);
    if (size == plan.sizes.end()) size = plan.sizes.insert(size, {layer.expert_bytes});
    size->num_experts += layer.num_experts();
    size->layer_experts = std::max(size->layer_experts, layer.num_experts());
  }
  const double device_share =
      std::clamp(static_cast<double>(budget.device_bytes) / plan.ExpertBytes(), 0.0, 1.0);
  for (TierSlots& slots : plan.sizes) {
    slots.device = static_cast<int>(device_share * slots.num_experts);
    if (slots.device > 1 && slots.device < slots.num_experts) {
      const auto all = static_cast<int>(slots.device + budget.lent_bytes / slots.expert_bytes);
      slots.reserve = std::clamp(all / 32, 1, std::min(kMostReserved, slots.device));
    }
    slots.host = HostSlotsForAll(slots);
  }
  const int64_t for_all = plan.HostBytes();
  if (for_all <= budget.host_bytes || !budget.may_use_disk) return plan;

  SetLeastWithDisk(budget.host_bytes, plan);
  const int64_t least = plan.HostBytes();
  const double host_share = static_cast<double>(std::max<int64_t>(budget.host_bytes - least, 0)) /
                            std::max<int64_t>(for_all + plan.overflow_bytes - least, 1);
  for (TierSlots& slots : plan.sizes) {
    slots.host += static_cast<int>(host_share * (HostSlotsForAll(slots) - slots.host));
    slots.disk = slots.host < HostSlotsForAll(slots);
    slots.loose = slots.layer_experts;
    if (plan.overflow_bytes > 0) slots.loose = std::clamp(slots.host / 2, 1, slots.loose);
  }
  return plan;
}

}  // namespace hadal
