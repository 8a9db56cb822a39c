#include "backend/experts/phases.h"

#include <algorithm>
#include <thread>

namespace hadal::experts {

// A thread waits only for tasks that others have begun, so it does not matter how many take part.
void Phases::Run(Work& work) {
  for (int phase = 0; phase < kCount; ++phase) {
    num_tasks_[phase] = work.NumTasks(phase);
    progress_[phase].unfinished.store(num_tasks_[phase], std::memory_order_relaxed);
    for (int share = 0; share < std::ssize(shares_); ++share) {
      shares_[share].next[phase].store(FirstTask(phase, share), std::memory_order_relaxed);
    }
  }
  pool_.ParallelFor(std::ssize(shares_), [&](int64_t /*index*/, int thread) {
    RunTasks(work, 0, thread);
    for (int phase = 1; phase < kCount; ++phase) {
      AwaitEnd(phase - 1, work.FirstBytes(phase, FirstTask(phase, thread)));
      RunTasks(work, phase, thread);
    }
  });
}

int Phases::FirstTask(int phase, int share) const {
  return static_cast<int>(int64_t{num_tasks_[phase]} * share / std::ssize(shares_));
}

void Phases::RunTasks(Work& work, int phase, int own_share) {
  const int num_shares = static_cast<int>(shares_.size());
  for (int i = 0; i < num_shares && progress_[phase].unfinished > 0; ++i) {
    const int share = (own_share + i) % num_shares;
    const int end = FirstTask(phase, share + 1);
    std::atomic<int>& next = shares_[share].next[phase];
    int num_finished = 0;
    for (; next < end; ++num_finished) {
      const int task = next++;
      if (task >= end) break;
      work.RunTask(phase, task);
    }
    if (num_finished > 0) progress_[phase].unfinished -= num_finished;
  }
}

void Phases::AwaitEnd(int phase, std::span<const std::byte> wanted) const {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kBytesAtOnce = 16 * kLineBytes;
  for (unsigned turn = 1; progress_[phase].unfinished > 0; ++turn) {
    const size_t bytes = std::min(wanted.size(), kBytesAtOnce);
    for (size_t line = 0; line < bytes; line += kLineBytes) __builtin_prefetch(&wanted[line], 0, 2);
    wanted = wanted.subspan(bytes);
    if (bytes == 0) PauseInSpin();
    if (turn % 1024 == 0) std::this_thread::yield();  // The cores may be oversubscribed.
  }
}

}  // namespace hadal::experts
