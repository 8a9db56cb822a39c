// The subcommands, and the flags that belong to one of them alone.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "cli/command.h"
#include "cli/engine_flags.h"
#include "cli/flag_group.h"
#include "cli/foreign_flags.h"
#include "cli/parallel_flags.h"
#include "cli/serve.h"

namespace hadal {
namespace {

// A rank whose GPU hangs still answers its peers, and shows only as a step that never ends.
constexpr std::chrono::seconds kWatchdogTimeoutOfRanks{20};

void AddModelFlags(CLI::App& app, Command& command) {
  FlagGroup flags(app, "Model");
  flags.Text("MODEL", "", "A checkpoint's folder, or a Hugging Face Hub id", command.source.name)
      ->group("Positionals")
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw)
      ->excludes(flags.Text("--model-path", "MODEL", "The same, as a flag", command.source.name));
  flags.Text("--revision", "NAME", "A branch, tag or commit on the Hub", command.source.revision);
  flags.Text("--download-dir", "FOLDER", "In place of the Hugging Face cache",
             command.source.download_dir);
  flags.OneOf("--log-level", "The least level that is logged", command.log_level,
              {{"debug", LogLevel::kDebug},
               {"info", LogLevel::kInfo},
               {"warning", LogLevel::kWarning},
               {"error", LogLevel::kError}});
}

void AddTerminalFlags(CLI::App& app, TerminalOptions& terminal) {
  FlagGroup flags(app, "Conversation");
  flags.Text("--system", "TEXT", "The system message", terminal.system);
  flags.Value("--temperature", "T", "0 for the likeliest token (default: the checkpoint's, or 1)",
              [&](const std::string& text) { terminal.temperature = ParseNumber(text, 0, 100); });
  flags.Count("--max-tokens", "Of one reply", terminal.max_tokens);
}

void AddRemoteFlags(CLI::App& app, RemoteOptions& remote) {
  FlagGroup flags(app, "With a server's URL as MODEL");
  flags.Value(
      "--api-key", "KEY", "To send to it", [&](const std::string& text) { remote.api_key = text; },
      "OPENAI_API_KEY");
  flags.Text("--served-model-name", "NAME", "Default: the first that it lists", remote.model_name);
}

void AddKernelBenchFlags(CLI::App& app, KernelBenchOptions& bench) {
  AddBackendFlags(app, bench.backend);
  FlagGroup flags(app, "Measurement");
  flags.Text("--filter", "TEXT,...", "Only the rows whose name contains one", bench.filter);
  flags.Switch("--json", "Print JSON in place of a table", bench.json, true);
}

void AddSubcommands(CLI::App& app, Command& command, ParallelSwitches& switches) {
  const auto add = [&](CLI::App& parent, Subcommand which, const char* name, const char* help) {
    return parent.add_subcommand(name, help)->preparse_callback([&command, which](size_t) {
      command.subcommand = which;
    });
  };
  CLI::App* serve = add(app, Subcommand::kServe, "serve", "Serve a model over HTTP");
  CLI::App* chat = add(app, Subcommand::kChat, "chat", "Talk to a model in the terminal");
  CLI::App* bench = add(app, Subcommand::kBench, "bench", "Measure a model, or a running server");
  CLI::App* inspect =
      add(app, Subcommand::kInspect, "inspect", "Describe a model and its memory plan");
  CLI::App* download =
      add(app, Subcommand::kDownload, "download", "Fetch and verify a model, and print its folder");
  for (CLI::App* subcommand : {serve, chat, bench, inspect, download}) {
    AddModelFlags(*subcommand, command);
    AddEngineFlags(*subcommand, command.model.engine, switches);
    AddPromptFlags(*subcommand, command.model);
  }
  AddServeFlags(*serve, command.serve, command.model);
  AddInspectFlags(*inspect, command.model.engine, command.inspect);
  AddInspectFlags(*download, command.model.engine, command.inspect);
  download->remove_option(download->get_option("--json"));
  FlagGroup(*download, "Model")
      .Switch("--force", "Download it even if it would not start", command.source.check_first,
              false);
  AddTerminalFlags(*chat, command.terminal);
  AddBenchFlags(*bench, command);
  AddServeFlags(*bench, command.serve, command.model);
  // The server that bench starts has no other client. These flags describe a server at a URL.
  for (CLI::Option* option : bench->get_options()) {
    const std::string name = option->get_name();
    if (name.starts_with("--api-key") || name == "--served-model-name")
      bench->remove_option(option);
  }
  AddRemoteFlags(*bench, command.remote);
  AddKernelBenchFlags(
      *add(*bench, Subcommand::kKernelBench, "kernels", "Check and time single ops, with no model"),
      command.kernel_bench);
  CLI::App* selftest =
      add(app, Subcommand::kSelftest, "selftest", "Check every op against the reference");
  AddBackendFlags(*selftest, command.model.engine.backend);
  FlagGroup(*selftest, "Checks")
      .Switch("--real-shapes", "Also at the published models' sizes, which takes minutes",
              command.selftest_real_shapes, true);
}

}  // namespace

std::optional<Command> ParseCommandLine(const std::vector<std::string>& arguments) {
  TranslatedLine line = TranslateForeignFlags(arguments);
  Command command = {.notes = std::move(line.notes)};
  CLI::App app("Hadal, an inference server for DeepSeek models", "hadal");
  app.set_version_flag("--version", "hadal " HADAL_VERSION);
  app.require_subcommand(0, 1);
  ParallelSwitches switches;
  AddSubcommands(app, command, switches);
  if (line.arguments.empty()) line.arguments = {"--help"};
  std::ranges::reverse(line.arguments);  // CLI11 takes them from the back.
  try {
    app.parse(line.arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    Fail(ErrorCode::kInvalidArgument, "{}; see hadal {}--help", error.what(),
         app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name() + " ");
  }
  const bool takes_model =
      command.subcommand != Subcommand::kKernelBench && command.subcommand != Subcommand::kSelftest;
  if (takes_model && command.source.name.empty()) {
    Fail(ErrorCode::kInvalidArgument, "no model is given; name a folder or a Hugging Face Hub id");
  }
  ParallelOptions& parallel = command.model.engine.parallel;
  SettleParallelOptions(switches, parallel);
  if (parallel.tp_size == 1) return command;
  parallel.command_line = arguments;
  const CLI::Option* watchdog =
      app.get_subcommands().front()->get_option_no_throw("--watchdog-timeout");
  if (watchdog == nullptr || watchdog->empty()) {
    command.serve.server.watchdog_timeout = kWatchdogTimeoutOfRanks;
  }
  return command;
}

}  // namespace hadal
