#include "server/served_model.h"

#include "base/log.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/metadata.h"
#include "text/scan.h"

namespace hadal {
namespace {

std::optional<PromptEncoder> LoadEncoder(const ServedModelOptions& options,
                                         const std::optional<Tokenizer>& tokenizer) {
  if (!tokenizer) return std::nullopt;
  return PromptEncoder::Load(options.engine.model_path, *tokenizer, options.chat);
}

}  // namespace

std::string DefaultModelName(const std::string& source) {
  std::error_code error;
  if (!std::filesystem::exists(source, error)) return source;
  std::filesystem::path folder = std::filesystem::absolute(source).lexically_normal();
  const bool is_file = !std::filesystem::is_directory(source);
  if (const auto part = GgufPartName::Parse(folder.filename().native())) return part->stem;
  if (is_file && folder.filename() != "config.json") return folder.stem();
  if (is_file || !folder.has_filename()) folder = folder.parent_path();
  // The Hub's cache has a model in models--OWNER--NAME/snapshots/COMMIT.
  const std::string above = folder.parent_path().parent_path().filename();
  if (std::string_view id = above; ConsumePrefix(id, "models--")) return ReplaceAll(id, "--", "/");
  return folder.has_filename() ? folder.filename().string() : source;
}

std::optional<Tokenizer> LoadTokenizerIfAny(const std::filesystem::path& model) {
  if (!ModelMetadata(model).Has(kTokenizerFile)) return std::nullopt;
  return Tokenizer::Load(model);
}

ServedModel::ServedModel(const ServedModelOptions& options)
    : options_(options),
      tokenizer_(LoadTokenizerIfAny(path())),
      encoder_(LoadEncoder(options, tokenizer_)),
      defaults_(LoadRequestDefaults(path(), options.defaults)),
      engine_(options.engine) {
  // Only now, so that a refusal of the engine is all that the log says.
  for (const std::string& note : ModelMetadata(path()).Notes()) LogLine(LogLevel::kInfo, note);
  if (encoder_) {
    Log(LogLevel::kInfo, "{}", encoder_->Describe());
  } else {
    Log(LogLevel::kWarning, "the model has no tokenizer.json, so only token ids are served");
  }
}

const Tokenizer& ServedModel::tokenizer() const {
  if (!tokenizer_) {
    Fail(ErrorCode::kUnsupported,
         "this model has no tokenizer.json; send token ids to /v1/completions or /generate");
  }
  return *tokenizer_;
}

const PromptEncoder& ServedModel::encoder() const {
  tokenizer();
  return *encoder_;
}

void ServedModel::ApplyThinking(const ThinkingChoice& choice, Conversation& conversation) const {
  const ThinkingChoice& defaults = options_.default_thinking;
  const bool by_default = defaults.enabled.value_or(encoder().format() != ChatFormat::kV31);
  const ThinkingSupport support = encoder().thinking_support();
  conversation.thinking = support == ThinkingSupport::kSwitch ? choice.enabled.value_or(by_default)
                                                              : support == ThinkingSupport::kAlways;
  conversation.effort = choice.effort.value_or(defaults.effort.value_or(Effort::kHigh));
  conversation.past_reasoning =
      choice.past_reasoning.value_or(defaults.past_reasoning.value_or(PastReasoning::kAsTrained));
}

}  // namespace hadal
