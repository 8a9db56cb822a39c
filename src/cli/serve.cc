#include "cli/serve.h"

#include <sys/resource.h>

#include <chrono>
#include <cstdlib>
#include <memory>

#include "base/log.h"
#include "base/socket.h"
#include "server/loading_notice.h"

namespace hadal {
namespace {

// Each connection takes a file descriptor, and the usual soft limit is 1,024.
void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::unique_ptr<ServedModel> LoadWithNotice(HttpServer& http, const ServeOptions& serve,
                                            const ModelFetcher& fetch_model) {
  const auto notice = std::make_shared<LoadingNotice>(http, serve.server.dispatcher.Access());
  ServedModelOptions options = fetch_model([&](const FetchProgress& progress) {
    notice->SetFetched(progress.verb, progress.done_bytes, progress.total_bytes);
  });
  notice->BeginLoading();
  if (options.engine.transfer.host.empty()) options.engine.transfer.host = serve.host;
  options.engine.on_load_progress = [weak = std::weak_ptr(notice)](int64_t loaded, int64_t total) {
    if (const auto alive = weak.lock()) alive->SetProgress(loaded, total);
  };
  return std::make_unique<ServedModel>(options);
}

}  // namespace

void RunServe(const ServeOptions& options, const ModelFetcher& fetch_model) {
  const auto start = std::chrono::steady_clock::now();
  RaiseOpenFileLimit();
  NeverWaitForTheLog();
  // First, so that a port in use is reported before the model is fetched and loaded.
  HttpServer http = options.uds.empty() ? HttpServer(options.host, options.port, options.limits)
                                        : HttpServer(options.uds, options.limits);
  const std::unique_ptr<ServedModel> model = LoadWithNotice(http, options, fetch_model);
  Server server(http, *model, options.server);
  http.OnTerminationSignal([&server] { server.Drain(); });

  if (const std::string simulated = ListSimulations(model->engine().info()); !simulated.empty()) {
    Log(LogLevel::kWarning, "replies are not the model's own; simulated: {}", simulated);
  }
  const std::string address = options.uds.empty()
                                  ? "http://" + SocketAddress{options.host, http.port()}.ToString()
                                  : "unix:" + options.uds.string();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  Log(LogLevel::kInfo, "serving {} at {} (ready in {:.2f} s)", model->name(), address,
      elapsed.count());
  try {
    server.Run();
  } catch (const Error& error) {
    // Unwinding would wait for the engine's thread, which may be stuck.
    LogLine(LogLevel::kError, error.what());
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace hadal
