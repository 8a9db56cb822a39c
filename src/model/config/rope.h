// The settings and frequencies of rotary position embeddings.
#pragma once

#include <vector>

#include "model/config.h"

namespace hadal {

class ConfigFields;

// These take the top level of config.json, and read rope_scaling and rope_theta or their newer
// spelling, rope_parameters.
RopeConfig ParseRope(const ConfigFields& config);
RopeConfig ParseV4WindowRope(const ConfigFields& config);
RopeConfig ParseV4CompressRope(const ConfigFields& config);

// The angle per position of each of the `width` / 2 pairs.
std::vector<float> RopeFrequencies(const RopeConfig& rope, int width);

}  // namespace hadal
