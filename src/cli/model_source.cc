// From MODEL on the command line to a path: for a start, for `download` and for `inspect`.
#include "checkpoint/hub/resolve.h"
#include "cli/command.h"
#include "engine/preflight.h"
#include "model/config.h"

namespace hadal {
namespace {

HubOptions HubOptionsFor(const ModelSource& source) {
  HubOptions hub = HubOptions::FromEnvironment();
  if (!source.revision.empty()) hub.revision = source.revision;
  if (!source.download_dir.empty()) hub.cache_folder = source.download_dir;
  hub.offline = hub.offline || source.offline;
  hub.stop = source.stop;
  hub.on_progress = source.on_progress;
  return hub;
}

std::string DescribeChatFormat(const ServedModelOptions& options) {
  const std::filesystem::path& folder = options.engine.model_path;
  const std::optional<Tokenizer> tokenizer = LoadTokenizerIfAny(folder);
  if (!tokenizer) return "none (no tokenizer.json)";
  const std::optional<ChatFormat> format =
      PromptEncoder::Load(folder, *tokenizer, options.chat).format();
  return format ? std::string(TraitsOf(*format).name) : "unknown (set --chat-format)";
}

// Throws what a start from the real files would.
void CheckBeforeDownload(const Command& command, const std::filesystem::path& stand_in) {
  ServedModelOptions options = command.model;
  options.engine.model_path = stand_in;
  options.engine.only_plans = command.subcommand == Subcommand::kDownload;
  try {
    DescribeChatFormat(options);
    CheckModelWouldStart(options.engine);
  } catch (const Error& error) {
    Fail(error.code(), "{}. No weights were downloaded; 'hadal download --force' skips this check",
         error.what());
  }
}

}  // namespace

ServedModelOptions FetchModel(const Command& command) {
  const ModelSource& source = command.source;
  const HubOptions hub = HubOptionsFor(source);
  ServedModelOptions options = command.model;
  if (options.name.empty()) options.name = DefaultModelName(source.name);
  ModelPreview check;
  std::function<void(const std::filesystem::path&)> check_config;
  if (source.check_first) {
    check_config = [](const std::filesystem::path& path) { ReadModelConfig(path); };
    check = [&](const std::filesystem::path& stand_in, int64_t /*download_bytes*/) {
      CheckBeforeDownload(command, stand_in);
    };
  }
  const bool is_random = options.engine.load_format == LoadFormat::kDummy;
  options.engine.model_path =
      ResolveModel(source.name, is_random ? ModelFiles::kWithoutWeights : ModelFiles::kAll, hub,
                   check, check_config);
  return options;
}

void RunDownload(const Command& command) {
  fmt::print("{}\n", FetchModel(command).engine.model_path.string());
}

void RunInspectCommand(const Command& command) {
  const auto inspect = [&](const std::filesystem::path& folder, int64_t download_bytes) {
    ServedModelOptions options = command.model;
    options.engine.model_path = folder;
    ReadModelConfig(folder);  // A fault in it comes before one in the tokenizer.
    InspectOptions request = command.inspect;
    request.engine = options.engine;
    request.chat_format = DescribeChatFormat(options);
    request.download_bytes = download_bytes;
    RunInspect(request);
  };
  const std::string& model = command.source.name;
  const HubOptions hub = HubOptionsFor(command.source);
  if (command.model.engine.load_format == LoadFormat::kDummy) {
    return inspect(ResolveModel(model, ModelFiles::kWithoutWeights, hub), 0);
  }
  PreviewModel(model, hub, inspect);
}

}  // namespace hadal
