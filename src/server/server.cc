#include "server/server.h"

#include <condition_variable>
#include <thread>

#include "base/log.h"
#include "server/status_lines.h"

namespace hadal {
namespace {

constexpr auto kWatchInterval = std::chrono::milliseconds(100);
constexpr auto kTimeToSendErrors = std::chrono::seconds(2);

}  // namespace

Server::Server(HttpServer& http, ServedModel& model, const ServerOptions& options)
    : http_(http),
      engine_(model.engine()),
      options_(options),
      runner_(model),
      dispatcher_(model, runner_, options.dispatcher) {}

void Server::Run() {
  {
    const std::jthread watchdog([this](const std::stop_token& stop) { Watch(stop); });
    http_.Run(dispatcher_);
  }
  if (failure_) throw Error(*failure_);
}

void Server::Drain() {
  const std::lock_guard lock(mutex_);
  if (drain_deadline_) {
    drain_deadline_ = Clock::now();
    return;
  }
  Log(LogLevel::kInfo, "shutting down; open requests have {} s to finish",
      options_.drain_timeout.count() / 1000.0);
  drain_deadline_ = Clock::now() + options_.drain_timeout;
  http_.Shutdown(options_.drain_timeout + kTimeToSendErrors);
}

void Server::Watch(const std::stop_token& stop) {
  std::condition_variable_any sleeper;
  StatusLines status(engine_.info(), engine_.Stats(), Clock::now());
  std::unique_lock lock(mutex_);
  while (!sleeper.wait_for(lock, stop, kWatchInterval, [&] { return stop.stop_requested(); })) {
    failure_ = FindEngineFailure();
    if (failure_) return Abort(*failure_);
    if (drain_deadline_ && Clock::now() >= *drain_deadline_) {
      return Abort(Error(ErrorCode::kUnavailable, "the server is shutting down"));
    }
    if (!options_.log_status) continue;
    for (const std::string& line : status.Update(engine_.Stats(), Clock::now())) {
      LogLine(LogLevel::kInfo, line);
    }
  }
}

std::optional<Error> Server::FindEngineFailure() const {
  const EngineHealth health = engine_.Health();
  if (health.failed) return Error(ErrorCode::kUnavailable, "the engine has failed");
  if (health.stalled <= options_.watchdog_timeout) return std::nullopt;
  return Error(ErrorCode::kUnavailable,
               fmt::format("the engine has not finished a step in {} s; on a slow machine, raise "
                           "--watchdog-timeout or lower --chunked-prefill-size",
                           options_.watchdog_timeout.count() / 1000.0));
}

void Server::Abort(const Error& error) {
  runner_.FailAll(error);
  http_.Shutdown(kTimeToSendErrors);
}

}  // namespace hadal
