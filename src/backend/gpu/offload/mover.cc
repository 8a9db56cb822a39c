#include "backend/gpu/offload/mover.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace hadal::gpu {
namespace {

constexpr std::chrono::microseconds kRoundInterval{300};
// Copies slow the misses that they meet, so a step gets only so many, and more the longer it is.
constexpr int kMovesInAStep = 24;
constexpr int kMissesPerFurtherMove = 4;
// Each request that one side had to wait for shifts this much work to that side.
constexpr float kCostStep = 0.01F;
constexpr double kMissesKeptEachStep = 0.97;

}  // namespace

Mover::Mover(Backend& backend, experts::Tiers& tiers, const PlacementOptions& options,
             const experts::TileCosts& costs)
    : tiers_(tiers),
      options_(options),
      costs_(costs),
      measured_link_seconds_(costs.link),
      words_bytes_(tiers.num_experts() * sizeof(uint32_t)),
      upload_(backend.Allocate(sizeof(Upload) + words_bytes_, MemoryKind::kStaging)),
      download_(backend.Allocate(sizeof(Download) + words_bytes_, MemoryKind::kStaging)),
      device_upload_(backend.Allocate(sizeof(Upload) + words_bytes_, MemoryKind::kDevice)),
      device_download_(backend.Allocate(sizeof(Download) + words_bytes_, MemoryKind::kDevice)),
      seen_uses_(tiers.num_experts()) {
  backend.Synchronize();  // The memory is still being zeroed.
  SendTable();
}

HandOver Mover::Describe(int layer, bool posts) const {
  auto* const up = reinterpret_cast<Upload*>(device_upload_.get());
  auto* const down = reinterpret_cast<Download*>(device_download_.get());
  const int first = tiers_.first_expert(layer);
  return {.counters = &down->counters,
          .layer = layer,
          .drafter = tiers_.layer(layer).drafter,
          .places = posts ? reinterpret_cast<const int32_t*>(up + 1) + first : nullptr,
          .uses = reinterpret_cast<uint32_t*>(down + 1) + first,
          .costs = &up->costs,
          .workers = options_.workers};
}

void Mover::Poll() {
  if (in_round_ && !round_done_.Done()) return;
  EndRound();
  const auto now = std::chrono::steady_clock::now();
  if (now < next_round_) return;
  if (!options_.churn) next_round_ = now + kRoundInterval;
  CollectCopies();
  StartCopies();
  BeginRound();
}

void Mover::FinishCopies() {
  up_.stream.Wait();
  down_.stream.Wait();
  CollectCopies();
}

void Mover::SendTable() {
  rounds_.Wait();
  EndRound();
  BeginRound();
  rounds_.Wait();
  EndRound();
}

void Mover::BeginRound() {
  auto* const up = reinterpret_cast<Upload*>(upload_.get());
  const uint64_t before = sent_version_;
  sent_version_ = tiers_.CopyTable(before, {reinterpret_cast<int32_t*>(up + 1), seen_uses_.size()});
  up->costs = costs_;
  rounds_.Copy(device_upload_.get(), up,
               sizeof(Upload) + (sent_version_ != before ? words_bytes_ : 0));
  rounds_.Copy(download_.get(), device_download_.get(), sizeof(Download) + words_bytes_);
  round_done_.Record(rounds_.handle());
  in_round_ = true;
}

// The count of ops was read after the table arrived. The next op may have looked at the table just
// before it was counted, and the one after that starts only when that has ended.
void Mover::EndRound() {
  if (!std::exchange(in_round_, false)) return;
  const StoreCounters now = reinterpret_cast<const Download*>(download_.get())->counters;
  if (graces_.empty() || graces_.back().first != sent_version_) {
    graces_.emplace_back(sent_version_, now.ops + 2);
  }
  while (!graces_.empty() && static_cast<int32_t>(now.ops - graces_.front().second) >= 0) {
    tiers_.MarkSafe(graces_.front().first);
    graces_.pop_front();
  }
  Learn(now);
}

void Mover::Learn(const StoreCounters& now) {
  const StoreCounters before = std::exchange(seen_, now);
  const auto steps = static_cast<int>(now.steps - before.steps);
  const auto misses = static_cast<int>(now.misses - before.misses);
  if (steps > 0) {
    tiers_.Advance(steps);
    const double kept = std::pow(kMissesKeptEachStep, steps);
    recent_misses_ *= kept;
    recent_tokens_ *= kept;
    const uint32_t interval = options_.swap_interval;
    if (interval > 0 && now.steps / interval != before.steps / interval) {
      const double step_misses = recent_misses_ * (1 - kMissesKeptEachStep);
      moves_allowed_ = kMovesInAStep + static_cast<int>(step_misses) / kMissesPerFurtherMove;
    }
  }
  recent_misses_ += misses;
  recent_tokens_ += now.tokens - before.tokens;
  const auto* uses = reinterpret_cast<const uint32_t*>(download_.get() + sizeof(Download));
  for (int expert = 0; expert < std::ssize(seen_uses_); ++expert) {
    if (uses[expert] == seen_uses_[expert]) continue;
    const uint32_t tiles = uses[expert] - std::exchange(seen_uses_[expert], uses[expert]);
    tiers_.Use(expert, static_cast<float>(std::min<uint32_t>(tiles, std::max(steps, 1))));
  }

  const auto link_was_late =
      static_cast<int>((now.cpu_first - before.cpu_first) - (now.gpu_first - before.gpu_first));
  costs_.link = std::clamp(costs_.link * std::exp(kCostStep * static_cast<float>(link_was_late)),
                           measured_link_seconds_ / 4, measured_link_seconds_ * 4);
  stats_.device_hits += now.device_rows - before.device_rows;
  stats_.host_hits += now.other_rows - before.other_rows;
  stats_.link_bytes += (now.link_tiles - before.link_tiles) * tiers_.layer(0).expert_bytes;
}

void Mover::CollectCopies() {
  for (Lane* lane : {&up_, &down_}) {
    for (; !lane->copies.empty() && lane->EventOf(0).Done(); ++lane->num_finished) {
      const experts::Tiers::Copy& copy = lane->copies.front();
      tiers_.Finish(copy);
      (copy.move.up ? stats_.bytes_to_device : stats_.bytes_to_host) += copy.bytes;
      stats_.moves += copy.move.up ? 1 : 0;
      lane->copies.pop_front();
    }
  }
}

void Mover::StartCopies() {
  const experts::MoveLimits limits = {.up = std::min(up_.room(), moves_allowed_),
                                      .down = options_.swap_interval > 0 ? down_.room() : 0,
                                      .churn = options_.churn};
  for (const experts::Tiers::Copy& copy : tiers_.Place(limits)) {
    Lane& lane = copy.move.up ? up_ : down_;
    lane.stream.Copy(copy.target, copy.source, copy.bytes);
    lane.EventOf(lane.copies.size()).Record(lane.stream.handle());
    lane.copies.push_back(copy);
    if (copy.move.up) --moves_allowed_;
  }
}

double Mover::MissSecondsPerToken() const {
  const double by_link = options_.workers != HostExpertWorkers::kCpu ? 1 / costs_.link : 0;
  const double by_cpu = options_.workers != HostExpertWorkers::kDevice ? 1 / costs_.Cpu(1, 1) : 0;
  return recent_misses_ / std::max(recent_tokens_, 1.0) / (by_link + by_cpu);
}

}  // namespace hadal::gpu
