#include "backend/host/host_store.h"

#include <utility>

namespace hadal {
namespace {

// The device's memory is the host's, so its slots are too.
ExpertStoreSpec WithoutDevice(ExpertStoreSpec spec) {
  for (TierSlots& slots : spec.tiers.sizes) {
    slots.host += std::exchange(slots.device, 0);
    slots.reserve = 0;
  }
  spec.loans.clear();
  return spec;
}

}  // namespace

HostStore::HostStore(Backend& backend, const ExpertStoreSpec& spec, experts::PackRows pack)
    : HostStore(backend, WithoutDevice(spec), pack,
                spec.tiers.DeviceBytes() + spec.tiers.HostBytes()) {}

HostStore::HostStore(Backend& backend, const ExpertStoreSpec& spec, experts::PackRows pack,
                     int64_t bytes)
    : memory_(backend.Allocate(bytes, MemoryKind::kDevice)),
      tiers_(spec, {.host = {memory_.get(), static_cast<size_t>(bytes)},
                    .matrix_bytes =
                        [&backend](const MatrixShape& shape) { return backend.MatrixBytes(shape); },
                    .pack = pack,
                    .fill =
                        [&backend](const Matrix& matrix, uint64_t seed, float deviation) {
                          backend.FillMatrix(matrix, seed, deviation);
                        }}) {}

std::span<const Ffn> HostStore::Fetch(int layer, int first_row,
                                      std::span<reference::Routing> routings,
                                      const std::function<void(const Router&)>& guess) {
  if (layer == 0 && first_row == 0) {
    ++step_;
    tiers_.Advance(1);
    tiers_.Place({});
  }
  std::vector<std::vector<int32_t>> rows(tiers_.layer(layer).num_experts());
  for (int row = 0; row < std::ssize(routings); ++row) {
    for (int i = 0; i < routings[row].count; ++i)
      rows[routings[row].experts[i]].push_back(first_row + row);
  }
  std::vector<experts::Tiers::Need> needs;
  for (int group = 0; group < std::ssize(rows); ++group) {
    if (rows[group].empty()) continue;
    hits_ +=
        needs.emplace_back(experts::Tiers::Need{group, static_cast<int>(rows[group].size())}).rows;
    tiers_.Use(tiers_.first_expert(layer) + group,
               static_cast<float>(rows[group].size()) / static_cast<float>(routings.size()));
  }
  tiers_.Claim(layer, needs, false);
  if (const Router* next = tiers_.RouterToGuess(layer + 1); next != nullptr && guess) guess(*next);

  found_.assign(rows.size(), {});
  for (const experts::Tiers::Need& need : needs) {
    if (tiers_.Await(layer, need, step_, rows[need.group])) {
      found_[need.group] = tiers_.ExpertAt(layer, tiers_.AddressOf(need.place));
    }
  }
  for (reference::Routing& routing : routings) {
    const reference::Routing all = std::exchange(routing, {});
    for (int i = 0; i < all.count; ++i) {
      if (found_[all.experts[i]].absent()) continue;
      routing.experts[routing.count] = all.experts[i];
      routing.weights[routing.count++] = all.weights[i];
    }
  }
  return found_;
}

ExpertStats HostStore::Stats() const {
  ExpertStats stats = tiers_.DiskStats();
  stats.host_hits = hits_ - stats.disk_hits;
  return stats;
}

}  // namespace hadal
