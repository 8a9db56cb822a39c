#include "cli/command.h"

#include "checkpoint/hub.h"
#include "cli/inspect.h"
#include "engine/ranks/follower.h"
#include "model/config.h"

namespace hadal {
namespace {

std::string DescribeChatFormat(const ServedModelOptions& options) {
  const std::filesystem::path& folder = options.engine.model_path;
  const std::optional<Tokenizer> tokenizer = LoadTokenizerIfAny(folder);
  if (!tokenizer) return "none (no tokenizer.json)";
  const std::optional<ChatFormat> format =
      PromptEncoder::Load(folder, *tokenizer, options.chat).format();
  return format ? std::string(TraitsOf(*format).name) : "unknown (set --chat-format)";
}

}  // namespace

ServedModelOptions FetchModel(const Command& command) {
  // Refuses a missing GPU before anything is downloaded.
  const BackendOptions& backend = command.model.engine.backend;
  const bool names_gpu = backend.device == Device::kCuda || backend.device == Device::kHip;
  if (names_gpu && command.subcommand != Subcommand::kInspect) CreateBackend(backend);

  const ModelSource& source = command.source;
  HubOptions hub = HubOptions::FromEnvironment();
  if (!source.revision.empty()) hub.revision = source.revision;
  if (!source.download_dir.empty()) hub.cache_folder = source.download_dir;

  ServedModelOptions options = command.model;
  if (options.name.empty()) options.name = source.name;
  std::filesystem::path& folder = options.engine.model_path;
  folder = ResolveModel(source.name, ModelFiles::kWithoutWeights, hub);
  // Refuses an unsupported model before its weights are downloaded.
  ReadModelConfig(folder);
  if (options.engine.load_format != LoadFormat::kDummy &&
      command.subcommand != Subcommand::kInspect) {
    folder = ResolveModel(source.name, ModelFiles::kAll, hub);
  }
  return options;
}

void RunCommand(const Command& command) {
  SetLogLevel(command.log_level);
  // Its parent has logged the notes, and has found the model.
  const bool is_child = command.model.engine.parallel.local_rank > 0;
  for (const std::string& note : command.notes) {
    if (!is_child) Log(LogLevel::kInfo, "{}", note);
  }
  const EngineOptions& engine = command.model.engine;
  if (IsFollowerProcess(engine.parallel) && command.subcommand != Subcommand::kInspect) {
    return RunFollowerProcess(is_child ? engine : FetchModel(command).engine);
  }
  switch (command.subcommand) {
    case Subcommand::kServe:
      return RunServe(command.serve, [&] { return FetchModel(command); });
    case Subcommand::kChat:
      return RunChat(command);
    case Subcommand::kSelftest:
      return RunSelftest(command);
    case Subcommand::kBench:
      return RunBenchCommand(command);
    case Subcommand::kKernelBench:
      return RunKernelBench(command.kernel_bench);
    case Subcommand::kInspect: {
      const ServedModelOptions options = FetchModel(command);
      return RunInspect({.engine = options.engine,
                         .chat_format = DescribeChatFormat(options),
                         .json = command.inspect.json});
    }
  }
}

}  // namespace hadal
