#include "cli/serve.h"

#include <sys/resource.h>

#include <chrono>
#include <cstdlib>

#include "base/log.h"
#include "base/socket.h"

namespace hadal {
namespace {

// Each connection takes a file descriptor, and the usual soft limit is 1,024.
void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

void RunServe(const ServeOptions& options, const std::function<ServedModelOptions()>& fetch_model) {
  const auto start = std::chrono::steady_clock::now();
  // First, so that a port in use is reported before the model is fetched and loaded.
  HttpServer http(options.host, options.port, options.limits);
  ServedModel model(fetch_model());
  Server server(http, model, options.server);
  RaiseOpenFileLimit();
  http.OnTerminationSignal([&server] { server.Drain(); });
  http.Listen();

  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  Log(LogLevel::kInfo, "serving {} at http://{} (ready in {:.2f} s)", model.name(),
      SocketAddress{options.host, http.port()}.ToString(), elapsed.count());
  try {
    server.Run();
  } catch (const Error& error) {
    // Unwinding would wait for the engine's thread, which may be stuck.
    LogLine(LogLevel::kError, error.what());
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace hadal
