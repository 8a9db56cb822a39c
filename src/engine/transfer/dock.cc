#include "engine/transfer/dock.h"

#include <utility>

namespace hadal {

Shipment::~Shipment() { dock_.Return(buffer_); }

std::span<const std::byte> Shipment::Read(std::vector<std::byte>& room) const {
  const auto bytes = static_cast<size_t>(dock_.staging().layout().BytesOf(parcel_));
  if (room.size() < bytes) room.resize(bytes);
  dock_.staging().Read(group_, buffer_, parcel_, room.data());
  return std::span(room).first(bytes);
}

Dock::Dock(const BufferPlan& plan, Staging& staging)
    : plan_(plan), staging_(staging), after_return_(plan.num_buffers()) {
  for (int lane = 0; lane < kNumLanes; ++lane) {
    for (int i = 0; i < plan.counts[lane]; ++i) {
      free_[lane].push_back(static_cast<int>(lanes_.size()));
      lanes_.push_back(static_cast<Lane>(lane));
    }
  }
}

std::optional<int> Dock::TryTake(Lane lane) {
  const std::lock_guard lock(mutex_);
  std::vector<int>& free = free_[static_cast<int>(lane)];
  if (free.empty()) return std::nullopt;
  const int buffer = free.back();
  free.pop_back();
  ++num_lent_;
  return buffer;
}

std::optional<int> Dock::Take(Lane lane, const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (const std::optional<int> buffer = TryTake(lane)) return buffer;
    std::unique_lock lock(mutex_);
    returned_.wait(lock, stop, [&] { return !free_[static_cast<int>(lane)].empty(); });
  }
  return std::nullopt;
}

void Dock::Return(int buffer) {
  const std::lock_guard lock(mutex_);
  free_[static_cast<int>(lanes_[buffer])].push_back(buffer);
  --num_lent_;
  if (after_return_[buffer]) due_.push_back(std::exchange(after_return_[buffer], nullptr));
  returned_.notify_all();
}

int Dock::num_lent() const {
  const std::lock_guard lock(mutex_);
  return num_lent_;
}

void Dock::AfterCopies(CacheMover* mover, int buffer, std::function<void()> action) {
  in_flight_.push_back({num_launched_, mover, buffer, std::move(action)});
}

void Dock::AfterReturn(int buffer, std::function<void()> action) {
  const std::lock_guard lock(mutex_);
  after_return_[buffer] = std::move(action);
}

bool Dock::Settle(const std::function<void()>& confirm) {
  std::vector<std::function<void()>> actions;
  {
    const std::lock_guard lock(mutex_);
    actions.swap(due_);
  }
  bool has_awaited = false;
  while (!in_flight_.empty() && in_flight_.front().steps_before <= num_completed_) {
    Copies& copies = in_flight_.front();
    if (copies.mover != nullptr) {
      copies.mover->AwaitBuffer(copies.buffer);
      has_awaited = true;
    }
    actions.push_back(std::move(copies.action));
    in_flight_.pop_front();
  }
  if (has_awaited) confirm();
  for (const std::function<void()>& action : actions) action();
  return has_awaited;
}

bool Dock::idle() const {
  const std::lock_guard lock(mutex_);
  return in_flight_.empty() && num_lent_ == 0 && due_.empty();
}

}  // namespace hadal
