// Reads top-level constants from Python source without running it. It knows string literals (plain,
// raw or triple-quoted, alone or joined), parentheses, comments and type annotations. Jinja
// spells its strings alike, so it reads those of chat templates too.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

// Both return nothing if `name` is never assigned, or is assigned something that must be computed.
// `source` has "\n" as its line ending.
std::optional<std::string> FindPythonString(std::string_view source, std::string_view name);
std::optional<std::map<std::string, std::string>> FindPythonStringDict(std::string_view source,
                                                                       std::string_view name);

using StringVariables = std::map<std::string_view, std::string_view>;

// The value in the first `set NAME = ...`, if it joins only literals and `variables`, by + or ~.
std::optional<std::string> FindJinjaString(std::string_view source, std::string_view name,
                                           const StringVariables& variables);
// The distinct literals that open with `start`, sorted.
std::vector<std::string> FindJinjaLiterals(std::string_view source, std::string_view start);

}  // namespace hadal
