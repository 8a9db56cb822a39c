// The parts of a config that only V4.1 has.
#pragma once

#include <optional>

#include "model/config.h"

namespace hadal {

class ConfigFields;

// `config` already has the fields that V4.1 shares with V4.
void ParseV41(const ConfigFields& fields, ModelConfig& config);

// `whole` is the top level of the config.
std::optional<VisionConfig> ParseV41Vision(const ConfigFields& whole, const ModelConfig& config);

// The two releases have the same config, so this goes by what the checkpoint is called.
void ChooseV41Release(const ModelMetadata& metadata, V41Config& v41);

}  // namespace hadal
