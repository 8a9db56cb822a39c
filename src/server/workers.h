// Threads for the work that must stay off the socket thread and the engine's. Any thread may post,
// and tasks must not throw.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace hadal {

// When long tasks hold all threads, further ones are started for a while, so that a short task
// does not wait for them.
class Workers {
 public:
  Workers(int num_threads, int max_threads);
  ~Workers();

  void Post(std::function<void()> task);
  // Waits for the tasks that are running. Those that have not begun, or come later, never run.
  void Stop();

 private:
  void StartThreads(int count);
  void Work();
  void Supervise();

  const int min_threads_;
  const int max_threads_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable changed_;  // For the supervisor, and for Stop.
  std::deque<std::function<void()>> tasks_;
  int num_threads_ = 0;
  int num_busy_ = 0;
  uint64_t num_begun_ = 0;
  bool stopped_ = false;
  std::thread supervisor_;
};

// Runs its tasks in order and one at a time, on whichever worker is free.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(std::shared_ptr<Workers> workers) : workers_(std::move(workers)) {}

  void Post(std::function<void()> task);

 private:
  void Schedule();
  void RunPosted();

  std::shared_ptr<Workers> workers_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  bool scheduled_ = false;
};

}  // namespace hadal
