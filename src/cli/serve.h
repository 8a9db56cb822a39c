// `hadal serve` and its flags.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "checkpoint/hub/fetch_progress.h"
#include "cli/flag_group.h"
#include "server/http.h"
#include "server/served_model.h"
#include "server/server.h"

namespace hadal {

struct ServeOptions {
  std::string host = "127.0.0.1";
  int port = 30000;
  std::filesystem::path uds;  // A Unix socket, in place of those two.
  HttpLimits limits;
  ServerOptions server;
};

// These borrow the options, which parsing fills in.
void AddPromptFlags(CLI::App& app, ServedModelOptions& model);
void AddServeFlags(CLI::App& app, ServeOptions& serve, ServedModelOptions& model);

// It may download for a long time.
using ModelFetcher = std::function<ServedModelOptions(FetchObserver)>;

// Returns after a signal to stop, or throws Error.
void RunServe(const ServeOptions& options, const ModelFetcher& fetch_model);

}  // namespace hadal
