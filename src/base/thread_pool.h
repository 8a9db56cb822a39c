// Runs the iterations of a loop on several threads. One thread at a time may start loops.
//
// Workers spin for a moment after a loop, since the next usually follows within microseconds, and
// then sleep. A loop waits for its iterations and not for the workers, so a worker that the system
// does not schedule holds nothing up.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace hadal {

// Tells the core that this thread only waits.
inline void PauseInSpin() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

class ThreadPool {
 public:
  // The caller counts as one of the threads. Idle workers sleep after `spin_time`.
  explicit ThreadPool(int num_threads,
                      std::chrono::microseconds spin_time = std::chrono::microseconds(200));
  ~ThreadPool();

  int num_threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(index, thread) for each index below `count`, with thread < num_threads(). It does
  // not allocate. `body` must not throw or start another loop.
  template <typename Body>
  void ParallelFor(int64_t count, const Body& body) {
    Run({count, &body, [](const void* erased, int64_t index, int thread) {
           (*static_cast<const Body*>(erased))(index, thread);
         }});
  }

  // No loop will come for a while, so the workers go to sleep at once.
  void Rest() { resting_ = true; }
  int num_sleeping() const { return num_sleeping_; }

 private:
  struct Loop {
    int64_t count = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int64_t index, int thread) = nullptr;
  };

  void Run(const Loop& loop);
  void RunUnclaimed(int thread);
  bool WaitForLoop();  // False when the pool is stopping.
  void Stop();

  std::chrono::microseconds spin_time_;
  Loop loop_;  // Read only by a thread that has claimed one of its iterations.
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<int> num_sleeping_ = 0;
  std::atomic<bool> resting_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace hadal
