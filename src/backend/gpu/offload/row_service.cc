#include "backend/gpu/offload/row_service.h"

#include <sys/prctl.h>

#include <atomic>
#include <chrono>

#include "checkpoint/row_table.h"

namespace hadal::gpu {

RowService::RowService(Backend& backend, int64_t max_rows, int width)
    : header_(backend.Allocate(sizeof(*mailbox_.header), MemoryKind::kStaging)),
      rows_(backend.Allocate(max_rows * sizeof(int32_t), MemoryKind::kStaging)),
      values_(backend.Allocate(max_rows * width * sizeof(uint16_t), MemoryKind::kStaging)),
      mailbox_{reinterpret_cast<experts::Correspondence<RowRequest>*>(header_.get()),
               reinterpret_cast<int32_t*>(rows_.get()), reinterpret_cast<uint16_t*>(values_.get()),
               max_rows},
      thread_([this](const std::stop_token& stop) { Serve(stop); }) {}

// A GPU cannot wake a thread. This one spins between steps if it has a core, and otherwise naps.
void RowService::Serve(const std::stop_token& stop) const {
  using std::chrono::steady_clock;
  constexpr std::chrono::microseconds kBusyNap{40};
  constexpr std::chrono::microseconds kIdleNap{1000};
  constexpr std::chrono::milliseconds kBusyTime{200};
  prctl(PR_SET_TIMERSLACK, 1000);  // In nanoseconds. The usual slack is longer than a busy nap.
  auto& header = *mailbox_.header;
  steady_clock::time_point busy_until;
  while (!stop.stop_requested()) {
    const uint32_t number = std::atomic_ref(header.posted).load(std::memory_order_acquire);
    if (number == header.answered) {
      const bool busy = steady_clock::now() < busy_until;
      if (busy && !shares_cores_) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(busy ? kBusyNap : kIdleNap);
      }
      continue;
    }
    const auto [table, num_tokens, columns] = header.request;
    table->Read({mailbox_.rows, static_cast<size_t>(num_tokens) * columns},
                Tensor::Dense(mailbox_.values, DType::kBf16, num_tokens, columns * table->width()));
    std::atomic_ref(header.answered).store(number, std::memory_order_release);
    busy_until = steady_clock::now() + kBusyTime;
  }
}

}  // namespace hadal::gpu
