// Reads top-level constants from Python source without running it. It knows string literals (plain,
// raw or triple-quoted, alone or joined), parentheses, comments and type annotations.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace hadal {

// Both return nothing if `name` is never assigned, or is assigned something that must be computed.
// `source` has "\n" as its line ending.
std::optional<std::string> FindPythonString(std::string_view source, std::string_view name);
std::optional<std::map<std::string, std::string>> FindPythonStringDict(std::string_view source,
                                                                       std::string_view name);

}  // namespace hadal
