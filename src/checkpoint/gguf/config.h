// A GGUF model's keys in the words of config.json and generation_config.json, so that one parser
// checks both kinds of checkpoint.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace hadal {

class GgufKeys;
struct GgufModel;

// Throws kUnsupported unless the keys are those of a model of a family that Hadal runs.
void RequireGgufArchitecture(const GgufKeys& keys);

// These throw for a key that is missing, has the wrong type, or asks for what Hadal lacks.
nlohmann::json ConfigOfGguf(const GgufModel& model);
nlohmann::json GenerationConfigOfGguf(const GgufKeys& keys);

// The keys of the model's architecture that Hadal does not know.
std::vector<std::string> UnreadGgufKeys(const GgufModel& model);

}  // namespace hadal
