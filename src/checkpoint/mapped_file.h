// A file of weights, mapped into memory. Any thread may read it, and moving it keeps its bytes
// where they are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

namespace hadal {

class MappedFile {
 public:
  // Reads nothing. Throws Error, which names the file.
  explicit MappedFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  std::span<const std::byte> bytes() const {
    return {static_cast<const std::byte*>(mapping_.get()), static_cast<size_t>(size_bytes_)};
  }
  std::string_view text() const {
    return {static_cast<const char*>(mapping_.get()), static_cast<size_t>(size_bytes_)};
  }

  // Nothing unless the address is one of this file's.
  std::optional<int64_t> OffsetOf(const std::byte* address) const;

  // Gives back the memory that reading `bytes` took, if they lie in this file.
  void Release(std::span<const std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  int64_t size_bytes_ = 0;
  std::unique_ptr<void, std::function<void(void*)>> mapping_;
};

}  // namespace hadal
