// The subcommands, and the flags that belong to one of them alone.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "base/error.h"
#include "bench/served/api_client.h"
#include "cli/command.h"
#include "cli/engine_flags.h"
#include "cli/flag_group.h"
#include "cli/launch_line.h"
#include "cli/parallel_flags.h"
#include "cli/serve.h"
#include "cli/spelling.h"

namespace hadal {
namespace {

// A rank whose GPU hangs still answers its peers, and shows only as a step that never ends.
constexpr std::chrono::seconds kWatchdogTimeoutOfRanks{20};
constexpr const char* kRemoteGroup = "With a server's URL as MODEL";

void AddModelFlags(CLI::App& app, Command& command) {
  FlagGroup flags(app, "Model");
  flags
      .Text("MODEL", "", "A checkpoint's folder, a GGUF file, or a Hub id: OWNER/NAME[:TAG]",
            command.source.name)
      ->group("Positionals")
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
  // TranslateLaunchLine turns this into MODEL, and reads the file of the next.
  flags.Text("--model-path", "MODEL", "The same, as a flag", command.source.name);
  flags.Value("--config", "FILE", "Flags in YAML, such as 'port: 8000'; the command line wins",
              [](const std::string& /*path*/) {});
  flags.Text("--revision", "NAME", "A branch, tag or commit on the Hub", command.source.revision);
  flags.Text("--download-dir", "FOLDER", "In place of the Hugging Face cache",
             command.source.download_dir);
  flags.Switch("--offline", "Use only what is downloaded", command.source.offline, true);
  flags.OneOf("--log-level", "The least level that is logged", command.log_level,
              {{"debug", LogLevel::kDebug},
               {"info", LogLevel::kInfo},
               {"warning", LogLevel::kWarning},
               {"warn", LogLevel::kWarning},
               {"error", LogLevel::kError},
               {"critical", LogLevel::kError}});
}

void AddTerminalFlags(CLI::App& app, TerminalOptions& terminal) {
  FlagGroup flags(app, "Conversation");
  flags.Text("--system", "TEXT", "The system message", terminal.system);
  flags.Value("--temperature", "T", "0 for the likeliest token (default: the checkpoint's, or 1)",
              [&](const std::string& text) { terminal.temperature = ParseNumber(text, 0, 100); });
  flags.Value("--top-p", "P", "Sample among the likeliest tokens that have this share",
              [&](const std::string& text) { terminal.top_p = ParseNumber(text, 0, 1); });
  flags.Count("--max-tokens", "Of one reply", terminal.max_tokens);
  flags.Switch("--each-line", "Each line of piped input is a message (default: all are one)",
               terminal.each_line, true);
}

void AddFileArgument(CLI::App& app, const char* name, const char* help, std::string& path) {
  app.add_option(name, path, help)->type_name("")->required();
}

void AddRemoteFlags(CLI::App& app, RemoteOptions& remote) {
  FlagGroup flags(app, kRemoteGroup);
  flags.Value(
      "--api-key", "KEY", "To send to it", [&](const std::string& text) { remote.api_key = text; },
      "HADAL_API_KEY");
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
    CLI::App* subcommand = parent.add_subcommand(name, help)->footer("");
    return subcommand->preparse_callback([&command, which](size_t) { command.subcommand = which; });
  };
  CLI::App* serve = add(app, Subcommand::kServe, "serve", "Serve a model over HTTP");
  CLI::App* chat =
      add(app, Subcommand::kChat, "chat", "Talk to a model, or a running server, in the terminal");
  CLI::App* batch = add(app, Subcommand::kBatch, "batch", "Answer a file of requests");
  CLI::App* perplexity =
      add(app, Subcommand::kPerplexity, "perplexity", "Measure how well a model predicts a text");
  CLI::App* bench = add(app, Subcommand::kBench, "bench", "Measure a model, or a running server");
  CLI::App* inspect =
      add(app, Subcommand::kInspect, "inspect", "Describe a model and its memory plan");
  CLI::App* download =
      add(app, Subcommand::kDownload, "download", "Fetch and verify a model, and print its path");
  for (CLI::App* subcommand : {serve, chat, batch, perplexity, bench, inspect, download}) {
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
  AddRemoteFlags(*chat, command.remote);
  AddFileArgument(*batch, "IN", "Requests in OpenAI's batch format, one on each line",
                  command.files.input);
  AddFileArgument(*batch, "OUT", "For the results; those that it already has are kept",
                  command.files.output);
  FlagGroup(*batch, "Model")
      .Text("--served-model-name", "NAME", "In the results", command.model.name);
  AddFileArgument(*perplexity, "TEXT", "A file of text", command.files.input);
  FlagGroup(*perplexity, "Output")
      .Switch("--json", "Print one JSON object", command.files.json, true);
  AddBenchFlags(*bench, command);
  AddServeFlags(*bench, command.serve, command.model);
  // The server that bench starts has no other client. These flags describe a server at a URL.
  for (CLI::Option* option : bench->get_options()) {
    const std::string name = option->get_name();
    if (name.starts_with("--api-key") || name == "--served-model-name") {
      bench->remove_option(option);
    }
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

std::map<std::string, Takes> FlagsOf(const CLI::App& subcommand) {
  std::map<std::string, Takes> flags;
  for (const CLI::Option* option : subcommand.get_options()) {
    Takes takes = option->get_allow_extra_args() ? Takes::kValues : Takes::kValue;
    if (option->get_items_expected_max() == 0) takes = Takes::kNothing;
    for (const std::string& name : option->get_lnames()) flags["--" + name] = takes;
    for (const std::string& name : option->get_snames()) flags["-" + name] = takes;
  }
  return flags;
}

// Null if `parent` has none of that name.
const CLI::App* FindSubcommand(const CLI::App& parent, const std::string& name) {
  const auto found =
      parent.get_subcommands([&](const CLI::App* app) { return app->get_name() == name; });
  return found.empty() ? nullptr : found.front();
}

[[noreturn]] void FailOnUnknownCommand(const CLI::App& app, const std::string& word) {
  std::vector<std::string> names = {"help", "--help", "--version"};
  for (const CLI::App* known : app.get_subcommands({})) names.push_back(known->get_name());
  const std::string name = word.substr(0, word.find('='));
  const std::string suggestion = SuggestName(name, names);
  Fail(ErrorCode::kInvalidArgument, "{} is not a command{}", name,
       suggestion.empty() ? "; try 'hadal serve MODEL', or see hadal help" : suggestion);
}

// The subcommand's name, and then the rest in Hadal's own flags.
TranslatedLine TranslateCommandLine(const CLI::App& app, std::vector<std::string> words) {
  if (words.empty() || words.front() == "help") {
    words.emplace_back("--help");
    if (words.front() == "help") words.erase(words.begin());
  }
  if (words.front() == "--help" || words.front() == "-h" || words.front() == "--version") {
    return {.arguments = {words.front()}};
  }
  FlagVocabulary vocabulary = {.command = "hadal"};
  const CLI::App* subcommand = &app;
  auto rest = words.begin();
  while (rest != words.end() && FindSubcommand(*subcommand, *rest) != nullptr) {
    subcommand = FindSubcommand(*subcommand, *rest);
    vocabulary.command += " " + *rest++;
  }
  if (subcommand == &app) FailOnUnknownCommand(app, words.front());
  vocabulary.own = FlagsOf(*subcommand);
  if (vocabulary.own.contains("--model-path")) {
    vocabulary.of_serve = FlagsOf(*FindSubcommand(app, "serve"));
  }
  vocabulary.num_files =
      std::ranges::count_if(subcommand->get_options(), &CLI::Option::get_required);
  TranslatedLine line = TranslateLaunchLine({rest, words.end()}, vocabulary);
  line.arguments.insert(line.arguments.begin(), words.begin(), rest);
  return line;
}

// The flags that set up a model would be lost on a server that is already running.
void CheckFlagsForUrl(const CLI::App& subcommand) {
  if (subcommand.get_name() != "chat" && subcommand.get_name() != "bench") {
    Fail(ErrorCode::kInvalidArgument,
         "hadal {} takes a folder, a GGUF file or a Hub id as MODEL, and no URL",
         subcommand.get_name());
  }
  std::set<std::string> allowed = {"MODEL", "--log-level", "Conversation", "Measurement",
                                   kRemoteGroup};
  if (subcommand.get_name() == "bench") {
    allowed.insert("--context-length");
  } else {
    allowed.insert({"--reasoning-effort", "--default-chat-template-kwargs"});
  }
  for (const CLI::Option* option : subcommand.get_options()) {
    if (option->empty() || allowed.contains(option->get_name()) ||
        allowed.contains(option->get_group()))
      continue;
    Fail(ErrorCode::kInvalidArgument, "{} cannot change a running server; give it to hadal serve",
         option->get_name());
  }
}

}  // namespace

std::optional<Command> ParseCommandLine(const std::vector<std::string>& arguments) {
  Command command;
  CLI::App app("Hadal, an inference server for DeepSeek models", "hadal");
  app.set_version_flag("--version", "hadal " HADAL_VERSION);
  app.footer("'hadal help COMMAND' lists a command's flags.");
  app.require_subcommand(0, 1);
  ParallelSwitches switches;
  AddSubcommands(app, command, switches);
  TranslatedLine line = TranslateCommandLine(app, arguments);
  command.notes = std::move(line.notes);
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
    Fail(ErrorCode::kInvalidArgument,
         "no model is given; name a folder, a GGUF file or a Hugging Face Hub id");
  }
  if (IsHttpUrl(command.source.name)) CheckFlagsForUrl(*app.get_subcommands().front());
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
