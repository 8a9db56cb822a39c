// One quantisation of a Hub repository of GGUF files, with its drafter and vision tower. Which
// files those are follows from their headers, by the rules for a folder.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/hub/repository.h"
#include "checkpoint/hub/resolve.h"

namespace hadal {

// The first part of the model with this tag, if the cache has all of it.
std::optional<std::filesystem::path> FindCachedGguf(const HubRepository& repository,
                                                    const std::string& tag);

// Throws if a file of that model, which lies in `snapshot`, does not match its hash.
void RequireSoundGguf(const HubRepository& repository, const std::filesystem::path& snapshot,
                      const std::filesystem::path& first_part);

// These are as in resolve.h, for a repository that has been listed or has the model cached.
std::filesystem::path ResolveGguf(const HubRepository& repository, const std::string& tag,
                                  ModelFiles files, const ModelPreview& check);
void PreviewGguf(const HubRepository& repository, const std::string& tag, const ModelPreview& use);

}  // namespace hadal
