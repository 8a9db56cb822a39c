// How far a download, or a check of cached files, has come.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace hadal {

struct FetchProgress {
  std::string_view verb;  // "downloaded" or "checked"; it outlives the call.
  int64_t done_bytes = 0;
  int64_t total_bytes = 0;
};

// Called from the threads that do the work, one at a time.
using FetchObserver = std::function<void(const FetchProgress&)>;

}  // namespace hadal
