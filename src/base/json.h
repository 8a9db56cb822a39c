// JSON from files and other outside text, with a limit on nesting and errors that name the source.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace hadal {

// Copying or printing a value recurses once per level.
inline constexpr int kMaxJsonDepth = 128;

// Throws kInvalidArgument with a message that starts with `source`. NaN and Infinity, which Python
// writes, become strings, so they fail only where a number is read. Keys are sorted:
// nlohmann::ordered_json takes quadratic time on large objects.
nlohmann::json ParseJson(std::string_view text, std::string_view source);

// A file whose top level is an object. Throws as ReadTextFile and ParseJson do.
nlohmann::json ReadJsonFile(const std::filesystem::path& path);

}  // namespace hadal
