// Which files of a model hold its weights. Folders and Hub repositories follow the same rules.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

inline constexpr std::string_view kConfigFile = "config.json";
inline constexpr std::string_view kShardIndexFile = "model.safetensors.index.json";

// The names of the entries directly inside `folder`, sorted.
std::vector<std::string> ListFolder(const std::filesystem::path& folder);

// Whether `name` is a relative path that stays inside its folder.
bool IsSafeFileName(std::string_view name);

// Whether a listing has shards, or their index, at its top level.
bool HasSafetensors(const std::vector<std::string>& files);

// Throws if `files`, the listing of `model`, has no safetensors, and weights in a container that
// Hadal does not read.
void RefuseOtherContainers(std::string_view model, const std::vector<std::string>& files);

// The shards among `files`. If the index is one of them, it is read from `folder`.
std::vector<std::string> ChooseShards(std::string_view model, const std::vector<std::string>& files,
                                      const std::filesystem::path& folder);

}  // namespace hadal
