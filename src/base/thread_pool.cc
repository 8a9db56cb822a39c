#include "base/thread_pool.h"

#include <chrono>
#include <system_error>

#include "base/error.h"

namespace hadal {
namespace {

// Returns whether `ready` came true in time. Yields now and then, since the cores may be
// oversubscribed.
template <typename Condition>
bool SpinUntil(std::chrono::microseconds spin_time, const Condition& ready) {
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  do {
    for (int i = 0; i < 1024; ++i) {
      if (ready()) return true;
      PauseInSpin();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int num_threads, std::chrono::microseconds spin_time)
    : spin_time_(spin_time) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      workers_.emplace_back([this, thread] {
        while (WaitForLoop()) RunUnclaimed(thread);
      });
    }
  } catch (const std::system_error& error) {
    Stop();
    Fail(ErrorCode::kUnavailable, "cannot start {} threads: {}; check ulimit -u and ulimit -v",
         num_threads, error.what());
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  Rest();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(const Loop& loop) {
  if (loop.count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < loop.count; ++index) loop.call(loop.body, index, 0);
    return;
  }
  loop_ = loop;
  if (resting_) resting_ = false;
  unfinished_ = loop.count;
  unclaimed_ = loop.count;
  if (num_sleeping_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  RunUnclaimed(0);
  while (!SpinUntil(spin_time_, [this] { return unfinished_ == 0; })) {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

void ThreadPool::RunUnclaimed(int thread) {
  int64_t num_finished = 0;
  for (int64_t left = unclaimed_--; left > 0; left = unclaimed_--) {
    loop_.call(loop_.body, loop_.count - left, thread);
    ++num_finished;
  }
  if (num_finished > 0) unfinished_ -= num_finished;
}

bool ThreadPool::WaitForLoop() {
  if (SpinUntil(spin_time_, [this] { return unclaimed_ > 0 || resting_; }) && !resting_)
    return true;
  std::unique_lock lock(mutex_);
  ++num_sleeping_;
  wake_.wait(lock, [this] { return stopping_ || unclaimed_ > 0; });
  --num_sleeping_;
  return !stopping_;
}

}  // namespace hadal
