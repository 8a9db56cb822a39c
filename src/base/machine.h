// What this process may use of the machine, within its container's limits.
#pragma once

#include <cstddef>
#include <filesystem>

namespace hadal {

// `root` is the folder that holds proc/ and sys/.
size_t AvailableMemoryBytes(const std::filesystem::path& root = "/");
int UsableCores(const std::filesystem::path& root = "/");

// Where Hadal keeps what it can do without: $HADAL_CACHE, or `hadal` among the user's caches.
std::filesystem::path CacheFolder();

}  // namespace hadal
