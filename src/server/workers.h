// Threads for the work that must stay off the socket thread and the engine's. Any thread may post,
// and tasks must not throw.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace hadal {

class Workers {
 public:
  explicit Workers(int num_threads);
  ~Workers();

  void Post(std::function<void()> task);
  // Waits for the tasks that are running. Those that have not begun, or come later, never run.
  void Stop();

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopped_ = false;
  std::vector<std::thread> threads_;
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
