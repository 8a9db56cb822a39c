// `--config FILE`: flags in vLLM's YAML form, one key for each.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "server/request_json.h"

namespace hadal {

// One flag as it was given, such as {"--api-key", {"a", "b"}}.
struct FlagUse {
  std::string name;
  std::vector<std::string> values;
};

// A list gives several values and a mapping gives JSON. Throws Error, naming the file.
std::vector<FlagUse> ReadConfigFile(const std::filesystem::path& path);

// What an unquoted word means inside JSON: true, false, a number, JSON itself, or else a string.
Json JsonOfWord(const std::string& word);

}  // namespace hadal
