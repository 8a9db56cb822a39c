// Serves one model over HTTP, from the first connection to a drain or a failure of the engine.
#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <stop_token>

#include "server/dispatcher.h"
#include "server/generation_runner.h"
#include "server/http.h"
#include "server/served_model.h"

namespace hadal {

struct ServerOptions {
  DispatcherOptions dispatcher;
  // The server fails once the engine has had work for this long without finishing a step.
  std::chrono::milliseconds watchdog_timeout = std::chrono::seconds(300);
  std::chrono::milliseconds drain_timeout = std::chrono::seconds(25);
  bool log_status = true;  // Throughput, and progress in long prompts.
};

class Server {
 public:
  // Borrows `http` and `model`.
  Server(HttpServer& http, ServedModel& model, const ServerOptions& options);

  // Returns after a drain. If the engine fails or is stuck, it ends the open replies with an error
  // and throws it; destroying the model could then block for ever.
  void Run();

  // Takes no more requests, and gives those that are open the drain time-out to finish. A second
  // call ends them at once. Any thread may call it.
  void Drain();

 private:
  using Clock = std::chrono::steady_clock;

  void Watch(const std::stop_token& stop);
  std::optional<Error> FindEngineFailure() const;
  void Abort(const Error& error);

  HttpServer& http_;
  const Engine& engine_;
  ServerOptions options_;
  GenerationRunner runner_;
  Dispatcher dispatcher_;

  std::mutex mutex_;
  std::optional<Clock::time_point> drain_deadline_;
  std::optional<Error> failure_;
};

}  // namespace hadal
