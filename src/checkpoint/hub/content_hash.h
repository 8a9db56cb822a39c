// The Hub names a file's contents by their hash: SHA-256 for a large file, and Git's SHA-1 for a
// small one. Any thread may call these.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "base/file.h"

namespace hadal {

// Whether `text` has the form of one of the two, in lower-case hexadecimal.
bool IsContentHash(std::string_view text);

// Reads the whole file. `on_read` is optional, and gets the size of each piece.
bool HasContentHash(const File& file, std::string_view hash,
                    const std::function<void(int64_t bytes)>& on_read = {});

}  // namespace hadal
