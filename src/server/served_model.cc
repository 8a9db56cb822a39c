#include "server/served_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"

namespace hadal {
namespace {

std::optional<PromptEncoder> LoadEncoder(const ServedModelOptions& options,
                                         const std::optional<Tokenizer>& tokenizer) {
  if (!tokenizer) {
    Log(LogLevel::kWarning, "the model has no tokenizer.json, so only token ids are served");
    return std::nullopt;
  }
  PromptEncoder encoder = PromptEncoder::Load(options.engine.model_path, *tokenizer, options.chat);
  Log(LogLevel::kInfo, "{}", encoder.Describe());
  return encoder;
}

SamplingParams LoadDefaultSampling(const std::filesystem::path& folder) {
  SamplingParams sampling;
  const std::filesystem::path path = folder / "generation_config.json";
  if (!std::filesystem::exists(path)) return sampling;
  const nlohmann::json config = ReadJsonFile(path);
  const auto read = [&](const char* key, double fallback) {
    return config.contains(key) && config[key].is_number() ? config[key].get<double>() : fallback;
  };
  sampling.temperature = read("temperature", sampling.temperature);
  sampling.top_p = read("top_p", sampling.top_p);
  sampling.top_k = std::clamp(read("top_k", sampling.top_k), 0.0, 1e9);
  return sampling;
}

}  // namespace

std::optional<Tokenizer> LoadTokenizerIfAny(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / "tokenizer.json")) return std::nullopt;
  return Tokenizer::Load(folder);
}

ServedModel::ServedModel(const ServedModelOptions& options)
    : options_(options),
      tokenizer_(LoadTokenizerIfAny(folder())),
      encoder_(LoadEncoder(options, tokenizer_)),
      default_sampling_(LoadDefaultSampling(folder())),
      engine_(options.engine) {}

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
}

}  // namespace hadal
