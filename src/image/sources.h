// The files and URLs from which the operator lets requests take images. By default there are none.
// Once they are set, any thread may read.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace hadal {

class ImageSources {
 public:
  struct Limits {
    int64_t max_bytes = 0;
    std::chrono::steady_clock::time_point deadline;
  };

  // These two throw Error for a value that could allow nothing.
  void AllowFolder(const std::string& folder);
  // HOST, on any port, or HOST:PORT.
  void AllowDomain(const std::string& domain);

  // The bytes at a file:, http: or https: URL. Throws kUnsupported if that kind is not allowed at
  // all, kOverloaded while too many others are fetched, and else kInvalidArgument.
  std::string Read(const std::string& url, const Limits& limits) const;

 private:
  std::string ReadFile(const std::string& url, int64_t max_bytes) const;
  std::string Fetch(std::string url, const Limits& limits) const;

  std::filesystem::path folder_;
  std::vector<std::string> domains_;
};

}  // namespace hadal
