// A few parallel loops, each of which needs the one before, run so that memory never rests.
//
// Each thread has a run of consecutive tasks, so it can prefetch from one into the next, and then
// takes what others have left. While it waits for a loop to end, it prefetches for the next.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/thread_pool.h"

namespace hadal::experts {

class Phases {
 public:
  static constexpr int kCount = 3;

  class Work {
   public:
    virtual ~Work() = default;
    virtual int NumTasks(int phase) const = 0;
    virtual void RunTask(int phase, int task) = 0;
    // What a thread that starts with this task reads first. Only for phases after the first.
    virtual std::span<const std::byte> FirstBytes(int phase, int task) const = 0;
  };

  // The caller of Run is one of the threads.
  Phases(int num_threads, std::chrono::microseconds spin_time)
      : shares_(num_threads), pool_(num_threads, spin_time) {}

  void Run(Work& work);
  void Rest() { pool_.Rest(); }

 private:
  struct alignas(128) Share {
    std::array<std::atomic<int>, kCount> next;
  };
  struct alignas(128) Progress {
    std::atomic<int> unfinished;
  };

  int FirstTask(int phase, int share) const;
  void RunTasks(Work& work, int phase, int own_share);
  void AwaitEnd(int phase, std::span<const std::byte> wanted) const;

  std::array<int, kCount> num_tasks_ = {};
  std::vector<Share> shares_;
  std::array<Progress, kCount> progress_;
  ThreadPool pool_;
};

}  // namespace hadal::experts
