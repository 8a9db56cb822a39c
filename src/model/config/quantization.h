// What a config says about the formats of its weights.
#pragma once

#include <string_view>

#include "model/config.h"
#include "model/config/config_fields.h"

namespace hadal {

// `text` is the file that `config` was parsed from; it alone keeps the order of Quark's overrides.
// Refuses formats that Hadal lacks, by name.
QuantizationConfig ParseQuantization(const ConfigFields& config, std::string_view text);

// Adds the NVFP4 that either config file announces, if it does.
void AddModelOpt(const ConfigFields& fields, QuantizationConfig& config);

}  // namespace hadal
