// `hadal bench`: its flags, and the choice between the engine alone and a server.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <map>
#include <thread>

#include "bench/served/api_client.h"
#include "cli/command.h"
#include "cli/flag_group.h"

namespace hadal {
namespace {

constexpr const char* kBenchModeNames =
    "throughput|speculation|prefix|image|agent|users|at-once|long-prompt";

void SetBenchModes(const std::vector<std::string>& names, Command& command) {
  using enum ServedCase;
  const std::map<std::string, BenchMode> engine_modes = {{"throughput", BenchMode::kThroughput},
                                                         {"speculation", BenchMode::kSpeculation},
                                                         {"prefix", BenchMode::kPrefix},
                                                         {"image", BenchMode::kImage}};
  const std::map<std::string, std::vector<ServedCase>> served_modes = {
      {"agent", {kAgent}},
      {"users", {kAtOnce, kLongPrompt}},
      {"at-once", {kAtOnce}},
      {"long-prompt", {kLongPrompt}}};
  std::vector<ServedCase>& cases = command.served_bench.cases;
  cases.clear();
  for (const std::string& text : names) {
    const std::string name = AsciiLower(text);
    if (served_modes.contains(name)) {
      std::ranges::copy(served_modes.at(name), std::back_inserter(cases));
    } else if (!engine_modes.contains(name)) {
      Fail(ErrorCode::kUnsupported, "expected {}, found '{}'", kBenchModeNames, text);
    } else if (names.size() > 1) {
      Fail(ErrorCode::kUnsupported, "{} runs without a server, so it combines with no other", name);
    } else {
      command.bench.mode = engine_modes.at(name);
    }
  }
}

ServerOptions Quietly(ServerOptions options) {
  options.dispatcher.request_level = LogLevel::kDebug;
  options.log_status = false;
  return options;
}

// Serves on a free port of the loopback interface for as long as it lives.
class InProcessServer {
 public:
  explicit InProcessServer(const Command& command)
      : http_("127.0.0.1", 0, command.serve.limits),
        model_(FetchModel(command)),
        server_(http_, model_, Quietly(command.serve.server)) {
    thread_ = std::jthread([this] {
      try {
        server_.Run();
      } catch (const Error& error) {
        // Unwinding would wait for the engine's thread, which may be stuck.
        LogLine(LogLevel::kError, error.what());
        std::_Exit(EXIT_FAILURE);
      }
    });
  }
  ~InProcessServer() { server_.Drain(); }

  std::string url() const { return fmt::format("http://127.0.0.1:{}", http_.port()); }

 private:
  HttpServer http_;
  ServedModel model_;
  Server server_;
  std::jthread thread_;
};

}  // namespace

void AddBenchFlags(CLI::App& app, Command& command) {
  BenchOptions& bench = command.bench;
  ServedBenchOptions& served = command.served_bench;
  FlagGroup flags(app, "Measurement");
  flags.List("--mode", kBenchModeNames,
             "From agent on they go over HTTP, and combine with commas. users is the last two",
             [&](const std::vector<std::string>& names) { SetBenchModes(names, command); });
  // Sizes that both kinds of benchmark have. Each has its own defaults.
  const auto sizes = [&](const char* name, const char* help, std::vector<int>& of_engine,
                         std::vector<int>& of_server) {
    flags.List(name, "N,...", help, [&](const std::vector<std::string>& items) {
      of_engine = of_server = ParseCounts(items);
    });
  };
  sizes("--batch-size", "Requests at once (default: 1; for users 1,4,16)", bench.batch_sizes,
        served.user_counts);
  sizes("--input-len", "Prompt tokens (default: 1024)", bench.input_lengths, served.input_lengths);
  flags.List("--output-len", "N,...",
             "Generated tokens; for users, one for each batch size (default: 128)",
             [&](const std::vector<std::string>& items) {
               served.output_lengths = ParseCounts(items);
               bench.output_length = served.output_lengths.front();
             });
  flags.Count("--long-input-len", "For users: the long prompt (default: 32K)",
              served.long_input_length);
  flags.Counts("--turn-len",
               "For agent: the start, then each turn (default: 16K,50,200,500,1000,2000,4000)",
               served.turn_lengths);
  flags.Count("--turn-output-len", "For agent: each reply (default: 64)",
              served.turn_output_length);
  flags.Count("--prompt-seed", "For agent and users: chooses other prompts (default: 0)",
              served.seed, 0);
  flags.Counts("--draft-tokens", "For speculation (default: 1,3,5)", bench.draft_tokens);
  flags.Switch("--json", "Print JSON in place of a table", bench.json, true);
}

void RunBenchCommand(const Command& command) {
  ServedBenchOptions served = command.served_bench;
  served.json = command.bench.json;
  if (IsHttpUrl(command.source.name)) {
    if (served.cases.empty()) {
      Fail(ErrorCode::kInvalidArgument, "a server is measured with --mode agent or --mode users");
    }
    served.url = command.source.name;
    served.api_key = command.remote.api_key;
    served.model_name = command.remote.model_name;
    served.context_length = command.model.engine.context_length;
    return RunServedBench(served, std::cout);
  }
  if (!served.cases.empty()) {
    const InProcessServer server(command);
    served.url = server.url();
    return RunServedBench(served, std::cout);
  }
  if (served.output_lengths.size() > 1) {
    Fail(ErrorCode::kInvalidArgument, "--output-len: several lengths are only for --mode users");
  }
  BenchOptions options = command.bench;
  options.engine = FetchModel(command).engine;
  RunBench(options);
}

}  // namespace hadal
