#include "engine/engine.h"

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/log.h"
#include "engine/driver.h"
#include "engine/validate.h"

namespace hadal {

// Callers leave commands in a queue, and the engine's thread carries them out between steps.
class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options)
      : driver_(options),
        max_requests_(int64_t{info().max_running_requests} + options.max_queued_requests),
        thread_([this] { Run(); }) {}

  ~Impl() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  const EngineInfo& info() const { return driver_.info(); }

  RequestId Submit(Request request, EventCallback on_event) {
    request = ValidateRequest(std::move(request), info());
    PageRoutes routes = driver_.RoutesFor(request);
    const std::lock_guard lock(mutex_);
    if (failure_) throw Error(*failure_);
    if (stopping_) Fail(ErrorCode::kUnavailable, "the engine is stopping");
    if (num_requests_ >= max_requests_) {
      Fail(ErrorCode::kOverloaded, "the server is busy with {} requests; try again later",
           num_requests_);
    }
    const RequestId id{++last_id_};
    const Clock::time_point arrival = Clock::now();
    if (num_requests_++ == 0) last_progress_ = arrival;
    commands_.emplace_back([this, id, arrival, request = std::move(request),
                            routes = std::move(routes), on_event = std::move(on_event)]() mutable {
      callbacks_.emplace(id, std::move(on_event));
      driver_.Add(id, std::move(request), std::move(routes), arrival);
    });
    wake_.notify_one();
    return id;
  }

  void Cancel(RequestId id) {
    Post([this, id] { driver_.Cancel(id); });
  }

  void FlushCache() {
    Post([this] { driver_.FlushCache(); });
  }

  EngineStats Stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.num_waiting = static_cast<int>(num_requests_) - stats.num_running;
    return stats;
  }

  EngineHealth Health() const {
    const std::lock_guard lock(mutex_);
    EngineHealth health{.failed = failure_.has_value() || driver_.lost_rank()};
    // A step that reads experts or tables from a slow disk may take minutes.
    const int64_t read = driver_.rank().BytesFromDisk();
    if (std::exchange(bytes_from_disk_, read) != read) last_progress_ = Clock::now();
    if (num_requests_ > 0) {
      health.stalled =
          std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - last_progress_);
    }
    return health;
  }

 private:
  using Command = std::function<void()>;

  void Post(Command command) {
    const std::lock_guard lock(mutex_);
    if (stopping_) return;
    commands_.push_back(std::move(command));
    wake_.notify_one();
  }

  void Run() {
    try {
      while (RunCommands()) {
        Deliver();  // A cancelled request need not wait for the next step.
        driver_.Advance();
        Deliver();
      }
      for (const auto& [id, on_event] : callbacks_) driver_.Cancel(id);
      FinishAll({.finish_reason = FinishReason::kCancelled});
      driver_.FinishWrites();
    } catch (const std::exception& cause) {
      const Error error(ErrorCode::kUnavailable,
                        fmt::format("the engine has stopped: {}", cause.what()));
      Log(LogLevel::kError, "{}", error.what());
      {
        const std::lock_guard lock(mutex_);
        failure_ = error;
        stopping_ = true;
      }
      RunCommands();
      FinishAll({.finish_reason = FinishReason::kError, .error = error});
    }
  }

  // Sleeps while there is nothing to do. Returns false once no more commands can come.
  bool RunCommands() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !commands_.empty() || !driver_.idle(); });
    const std::vector<Command> commands = std::exchange(commands_, {});
    const bool go_on = !stopping_;
    lock.unlock();
    for (const Command& command : commands) command();
    return go_on;
  }

  // The statistics come first, so that whoever has seen an event finds it counted.
  void Deliver() {
    std::vector<AddressedEvent> events = driver_.TakeEvents();
    const EngineStats stats = driver_.Stats();
    {
      const std::lock_guard lock(mutex_);
      // A request that waits for a slow mask is not stalled: its constraint limits that time.
      if (stats.steps != stats_.steps || driver_.steps_in_flight() == 0)
        last_progress_ = Clock::now();
      stats_ = stats;
      for (const auto& [id, event] : events) {
        if (event.finish_reason) --num_requests_;
      }
    }
    for (auto& [id, event] : events) {
      const bool is_last = event.finish_reason.has_value();
      callbacks_.at(id)(std::move(event));
      if (is_last) callbacks_.erase(id);
    }
  }

  void FinishAll(const RequestEvent& event) {
    {
      const std::lock_guard lock(mutex_);
      num_requests_ = 0;
      stats_.num_running = 0;
    }
    for (const auto& [id, on_event] : std::exchange(callbacks_, {})) on_event(event);
  }

  // Of the engine's thread.
  Driver driver_;
  std::unordered_map<RequestId, EventCallback> callbacks_;

  mutable std::mutex mutex_;  // Guards the members down to the thread.
  std::condition_variable wake_;
  std::vector<Command> commands_;
  int64_t max_requests_;
  int64_t num_requests_ = 0;  // Submitted and not finished.
  uint64_t last_id_ = 0;
  bool stopping_ = false;
  std::optional<Error> failure_;
  EngineStats stats_;
  mutable Clock::time_point last_progress_;
  mutable int64_t bytes_from_disk_ = 0;

  std::thread thread_;
};

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return impl_->info(); }

RequestId Engine::Submit(Request request, EventCallback on_event) {
  return impl_->Submit(std::move(request), std::move(on_event));
}

void Engine::Cancel(RequestId id) { impl_->Cancel(id); }
void Engine::FlushCache() { impl_->FlushCache(); }
EngineStats Engine::Stats() const { return impl_->Stats(); }
EngineHealth Engine::Health() const { return impl_->Health(); }

}  // namespace hadal
