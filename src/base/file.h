// Whole small files. Errors name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace hadal {

// Over ten times the largest published tokenizer or shard index.
inline constexpr int64_t kMaxTextFileBytes = int64_t{128} << 20;

// The file without its UTF-8 byte order mark. Throws kNotFound, or kInvalidArgument if it is
// unreadable, too large or a Git LFS pointer.
std::string ReadTextFile(const std::filesystem::path& path, int64_t max_bytes = kMaxTextFileBytes);

// Creates missing folders. Readers see the old contents or the new, never a part.
void WriteFile(const std::filesystem::path& path, std::string_view contents);

// Throws if `contents` is the stub that a clone without Git LFS leaves in place of `path`.
void RefuseLfsPointer(const std::filesystem::path& path, std::string_view contents);

}  // namespace hadal
