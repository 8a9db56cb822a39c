#include "server/workers.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace hadal {
namespace {

constexpr auto kLongestStandstill = std::chrono::milliseconds(25);
constexpr auto kSpareThreadLife = std::chrono::seconds(2);

}  // namespace

Workers::Workers(int num_threads, int max_threads)
    : min_threads_(num_threads), max_threads_(max_threads) {
  try {
    const std::lock_guard lock(mutex_);
    StartThreads(num_threads);
    if (max_threads > num_threads) supervisor_ = std::thread([this] { Supervise(); });
  } catch (const std::system_error& error) {
    Stop();
    Fail(ErrorCode::kOutOfMemory, "cannot start a thread: {}; check ulimit -u and ulimit -v",
         error.what());
  }
}

Workers::~Workers() { Stop(); }

void Workers::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  tasks_.push_back(std::move(task));
  num_busy_ < num_threads_ ? posted_.notify_one() : changed_.notify_all();
}

void Workers::Stop() {
  std::deque<std::function<void()>> dropped;
  std::unique_lock lock(mutex_);
  stopped_ = true;
  dropped.swap(tasks_);
  posted_.notify_all();
  changed_.notify_all();
  changed_.wait(lock, [this] { return num_threads_ == 0; });
  lock.unlock();
  if (supervisor_.joinable()) supervisor_.join();
}

void Workers::StartThreads(int count) {
  for (int i = 0; i < count; ++i, ++num_threads_) std::thread([this] { Work(); }).detach();
}

void Workers::Work() {
  const auto has_news = [this] { return stopped_ || !tasks_.empty(); };
  std::unique_lock lock(mutex_);
  while (true) {
    if (num_threads_ > min_threads_) posted_.wait_for(lock, kSpareThreadLife, has_news);
    if (num_threads_ <= min_threads_) posted_.wait(lock, has_news);
    if (tasks_.empty()) break;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    ++num_begun_;
    if (++num_busy_ == num_threads_ && !tasks_.empty()) changed_.notify_all();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    --num_busy_;
  }
  --num_threads_;
  changed_.notify_all();
}

void Workers::Supervise() {
  const auto is_full = [this] { return num_busy_ == num_threads_ && !tasks_.empty(); };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopped_ || is_full(); });
    const uint64_t num_begun = num_begun_;
    if (changed_.wait_for(lock, kLongestStandstill, [this] { return stopped_; })) return;
    if (num_begun != num_begun_ || !is_full()) continue;
    try {
      StartThreads(std::min<int64_t>(std::ssize(tasks_), max_threads_ - num_threads_));
    } catch (const std::system_error&) {
      continue;  // The tasks wait for the threads that there are.
    }
  }
}

void Strand::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  if (!std::exchange(scheduled_, true)) Schedule();
}

void Strand::Schedule() {
  workers_->Post([self = shared_from_this()] { self->RunPosted(); });
}

void Strand::RunPosted() {
  std::unique_lock lock(mutex_);
  const std::vector<std::function<void()>> tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (const std::function<void()>& task : tasks) task();
  lock.lock();
  // Going to the back of the queue gives the other strands their turn.
  scheduled_ = !tasks_.empty();
  if (scheduled_) Schedule();
}

}  // namespace hadal
