#include "cli/command.h"

#include <utility>

#include "engine/ranks/follower.h"

namespace hadal {

void RunCommand(const Command& command) {
  SetLogLevel(command.log_level);
  // Its parent has logged the notes, and has found the model.
  const bool is_child = command.model.engine.parallel.local_rank > 0;
  for (const std::string& note : command.notes) {
    if (!is_child) Log(LogLevel::kInfo, "{}", note);
  }
  const EngineOptions& engine = command.model.engine;
  const bool starts_model =
      command.subcommand != Subcommand::kInspect && command.subcommand != Subcommand::kDownload;
  if (starts_model && IsFollowerProcess(engine.parallel)) {
    return RunFollowerProcess(is_child ? engine : FetchModel(command).engine);
  }
  switch (command.subcommand) {
    case Subcommand::kServe:
      return RunServe(command.serve, [&](FetchObserver on_progress) {
        Command observed = command;
        observed.source.on_progress = std::move(on_progress);
        return FetchModel(observed);
      });
    case Subcommand::kChat:
      return RunChat(command);
    case Subcommand::kBatch:
      return RunBatch(command);
    case Subcommand::kPerplexity:
      return RunPerplexity(command);
    case Subcommand::kSelftest:
      return RunSelftest(command);
    case Subcommand::kBench:
      return RunBenchCommand(command);
    case Subcommand::kKernelBench:
      return RunKernelBench(command.kernel_bench);
    case Subcommand::kInspect:
      return RunInspectCommand(command);
    case Subcommand::kDownload:
      return RunDownload(command);
  }
}

}  // namespace hadal
