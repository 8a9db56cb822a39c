// A checkpoint that is ready for use: its engine, its text side and its defaults for requests.
// Any thread may use it.
#pragma once

#include <ctime>
#include <filesystem>
#include <optional>
#include <string>

#include "engine/engine.h"
#include "image/sources.h"
#include "server/request_defaults.h"
#include "server/response_store.h"
#include "text/prompt_encoder.h"
#include "text/tokenizer.h"

namespace hadal {

// What a request, or a flag, says about thinking.
struct ThinkingChoice {
  std::optional<bool> enabled;
  std::optional<Effort> effort;
  std::optional<PastReasoning> past_reasoning;
};

struct ServedModelOptions {
  EngineOptions engine;
  ChatOptions chat;
  std::string name;  // In the API.
  ThinkingChoice default_thinking;
  DefaultsOptions defaults;
  ImageSources image_sources;
};

class ServedModel {
 public:
  // Throws Error. The text side is read first, so its faults are found before weights load.
  explicit ServedModel(const ServedModelOptions& options);

  const std::string& name() const { return options_.name; }
  const std::filesystem::path& path() const { return options_.engine.model_path; }
  std::time_t loaded_at() const { return loaded_at_; }
  Engine& engine() { return engine_; }
  const Engine& engine() const { return engine_; }

  // Without a tokenizer only token ids are served, and the two accessors throw kUnsupported.
  bool has_tokenizer() const { return tokenizer_.has_value(); }
  const Tokenizer& tokenizer() const;
  const PromptEncoder& encoder() const;

  const RequestDefaults& defaults() const { return defaults_; }
  const ImageSources& image_sources() const { return options_.image_sources; }
  ResponseStore& responses() const { return responses_; }

  // Sets all about thinking: from `choice`, else the flags, else the format's own default.
  void ApplyThinking(const ThinkingChoice& choice, Conversation& conversation) const;

 private:
  ServedModelOptions options_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<PromptEncoder> encoder_;
  RequestDefaults defaults_;
  mutable ResponseStore responses_;
  Engine engine_;
  std::time_t loaded_at_ = std::time(nullptr);
};

// The name in the API of a model given as `source`: a Hub id whole, or the own name of a
// folder or a GGUF file, since its path is not the clients' business.
std::string DefaultModelName(const std::string& source);

// Nothing if the model has none.
std::optional<Tokenizer> LoadTokenizerIfAny(const std::filesystem::path& model);

}  // namespace hadal
