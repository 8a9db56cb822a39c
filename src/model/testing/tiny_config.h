// Configs of very small models with the published head widths.
#pragma once

#include <string>
#include <string_view>

namespace hadal {

// `name` is a model_type, or "dspark" for V4 with that drafter. `patch` is a JSON merge patch: its
// fields replace the config's, and null removes one.
std::string TinyConfig(std::string_view name, std::string_view patch = "{}");

}  // namespace hadal
