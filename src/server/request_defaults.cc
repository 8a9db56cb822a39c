#include "server/request_defaults.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/ascii.h"
#include "base/json.h"
#include "checkpoint/metadata.h"

namespace hadal {
namespace {

constexpr std::array<std::string_view, 10> kDefaultSettings = {"temperature",
                                                               "top_k",
                                                               "top_p",
                                                               "min_p",
                                                               "repetition_penalty",
                                                               "presence_penalty",
                                                               "frequency_penalty",
                                                               "max_new_tokens",
                                                               "max_tokens",
                                                               "do_sample"};

void ReadDefaults(const Field& fields, RequestDefaults& defaults) {
  defaults.sampling = ReadSamplingParams(fields, defaults.sampling);
  if (defaults.sampling.top_p == 0) fields["top_p"].Expected("a number above 0");
  if (defaults.sampling.repetition_penalty == 0) {
    fields["repetition_penalty"].Expected("a number above 0");
  }
  if (fields["do_sample"].Bool() == false) defaults.sampling.temperature = 0;
  if (const Field length = fields["max_new_tokens"].Or(fields["max_tokens"])) {
    // llama.cpp's -1 and -2 mean as many as fit.
    defaults.max_tokens = length.Int(-2) > 0 ? length.Int(1) : std::nullopt;
  }
}

// A checkpoint's file is written for transformers, and an odd value in it must not stop a server.
SamplingParams RecommendedSampling(const nlohmann::json& config) {
  SamplingParams sampling;
  const auto read = [&](const char* key, double fallback) {
    return config.contains(key) && config[key].is_number() ? config[key].get<double>() : fallback;
  };
  sampling.temperature = read("temperature", sampling.temperature);
  sampling.top_p = read("top_p", sampling.top_p);
  sampling.top_k = std::clamp(read("top_k", sampling.top_k), 0.0, 1e9);
  return sampling;
}

}  // namespace

RequestDefaults LoadRequestDefaults(const std::filesystem::path& model,
                                    const DefaultsOptions& options) {
  RequestDefaults defaults;
  const std::string source = AsciiLower(options.generation_config);
  if (source == "auto") {
    defaults.sampling = RecommendedSampling(ModelMetadata(model).JsonIfAny(kGenerationConfigFile));
  } else if (source != "vllm") {
    const auto path = std::filesystem::path(options.generation_config) / kGenerationConfigFile;
    const Json config = ReadJsonFile(path);
    try {
      ReadDefaults(Field(config), defaults);
    } catch (const Error& error) {
      Fail(error.code(), "{}: {}", path.string(), error.what());
    }
  }
  OverrideDefaults(options.override_generation_config, defaults);
  defaults.most_tokens = defaults.max_tokens;  // For vLLM it is a limit too; for SGLang it is not.
  OverrideDefaults(options.preferred_sampling_params, defaults);
  return defaults;
}

void OverrideDefaults(const std::string& json, RequestDefaults& defaults) {
  if (json.empty()) return;
  const Json settings = ParseClientJson(json, "the value");
  for (const auto& [name, value] : Field(settings).Members()) {
    if (std::ranges::count(kDefaultSettings, name) > 0) continue;
    Fail(ErrorCode::kUnsupported,
         "{:.60} cannot be a default; expected temperature, top_k, top_p, min_p, a penalty or "
         "max_new_tokens",
         name);
  }
  ReadDefaults(Field(settings), defaults);
}

SamplingParams ReadSamplingParams(const Field& fields, const SamplingParams& defaults) {
  const auto read = [](const Field& field, double min, double max, float fallback) -> float {
    return field.Number(min, max).value_or(fallback);
  };
  const Field repetition = fields["repetition_penalty"].Or(fields["repeat_penalty"]);
  return {.temperature = read(fields["temperature"], 0, 100, defaults.temperature),
          .top_k = std::max(fields["top_k"].Int(-1).value_or(defaults.top_k), 0),
          .top_p = read(fields["top_p"], 0, 1, defaults.top_p),
          .min_p = read(fields["min_p"], 0, 1, defaults.min_p),
          .repetition_penalty = read(repetition, 0, 100, defaults.repetition_penalty),
          .presence_penalty = read(fields["presence_penalty"], -2, 2, defaults.presence_penalty),
          .frequency_penalty = read(fields["frequency_penalty"], -2, 2, defaults.frequency_penalty),
          .seed = fields["seed"].Or(fields["sampling_seed"]).Bits()};
}

}  // namespace hadal
