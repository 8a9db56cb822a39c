// The sampling of requests that state none: the checkpoint's, unless flags say otherwise.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "engine/request.h"
#include "server/request_json.h"

namespace hadal {

// Each field is the flag of the same name.
struct DefaultsOptions {
  std::string generation_config = "auto";  // Or "vllm" for none, or a folder.
  std::string override_generation_config;  // This and the next are JSON objects, or empty.
  std::string preferred_sampling_params;
};

struct RequestDefaults {
  SamplingParams sampling;
  std::optional<int> max_tokens;   // In place of each route's own default.
  std::optional<int> most_tokens;  // A longer stated length is cut to this.
};

// Throws Error, which names the flag or the file.
RequestDefaults LoadRequestDefaults(const std::filesystem::path& model,
                                    const DefaultsOptions& options);

// Applies one of the JSON flags. Throws for a setting that cannot be a default.
void OverrideDefaults(const std::string& json, RequestDefaults& defaults);

SamplingParams ReadSamplingParams(const Field& fields, const SamplingParams& defaults);

}  // namespace hadal
