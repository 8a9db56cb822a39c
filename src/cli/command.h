// A command line as typed values, and the subcommands that act on it.
#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "base/log.h"
#include "bench/engine_bench.h"
#include "bench/kernels/kernel_bench.h"
#include "bench/served/served_bench.h"
#include "checkpoint/hub/fetch_progress.h"
#include "cli/inspect.h"
#include "cli/serve.h"
#include "server/served_model.h"

namespace hadal {

enum class Subcommand {
  kServe,
  kChat,
  kBatch,
  kPerplexity,
  kBench,
  kKernelBench,
  kInspect,
  kDownload,
  kSelftest
};

// Where a model comes from. Empty fields leave the choice to the environment.
struct ModelSource {
  std::string name;  // A folder, a GGUF file or a Hub id.
  std::string revision;
  std::string download_dir;
  bool offline = false;
  bool check_first = true;  // That the model would start, before its weights are downloaded.
  std::stop_token stop;     // Ends a download with an Error.
  FetchObserver on_progress;
};

// For a command whose model is a running server's URL.
struct RemoteOptions {
  std::string api_key;
  std::string model_name;
};

struct TerminalOptions {
  std::string system;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> max_tokens;
  bool each_line = false;  // Of piped input is a message.
};

// Of `batch` and `perplexity`.
struct FileOptions {
  std::string input;
  std::string output;
  bool json = false;
};

struct Command {
  Subcommand subcommand = Subcommand::kServe;
  LogLevel log_level = LogLevel::kInfo;
  std::vector<std::string> notes;  // On flags that have no effect.
  ModelSource source;
  ServedModelOptions model;  // Without its path, which FetchModel finds.
  ServeOptions serve;
  TerminalOptions terminal;
  RemoteOptions remote;
  FileOptions files;
  BenchOptions bench;  // Without `engine`.
  ServedBenchOptions served_bench;
  InspectOptions inspect;  // Only `json`.
  KernelBenchOptions kernel_bench;
  bool selftest_real_shapes = false;
};

// `arguments` follow the program's name. Returns nothing after printing help or the version, and
// throws Error for a bad line.
std::optional<Command> ParseCommandLine(const std::vector<std::string>& arguments);

// Throws Error.
void RunCommand(const Command& command);

// The command's model options, with the model's local path.
ServedModelOptions FetchModel(const Command& command);

// Borrows the command, which parsing fills in.
void AddBenchFlags(CLI::App& app, Command& command);

void RunBatch(const Command& command);
void RunBenchCommand(const Command& command);
void RunChat(const Command& command);
void RunDownload(const Command& command);
void RunInspectCommand(const Command& command);
void RunPerplexity(const Command& command);
void RunSelftest(const Command& command);

}  // namespace hadal
