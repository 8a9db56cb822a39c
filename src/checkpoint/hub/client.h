// The requests that Hadal makes of the Hub about one model. Any thread may make them.
//
// Redirects are followed, and the token goes only to the endpoint itself. A token that is refused
// is left out from then on. A rate limit is waited out. Another failure that may pass is
// kUnavailable, and all but Download try again after it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/hub/options.h"

namespace hadal {

struct HubRevision {
  std::string commit;
  std::vector<std::string> files;
};

struct HubFile {
  std::string name;
  std::string commit;
  std::string hash;  // Of the contents; see content_hash.h.
  int64_t size_bytes = 0;
};

// Takes the next bytes of a file, and their position in it.
using ByteSink = std::function<void(int64_t offset, std::string_view bytes)>;

enum class Patience { kFull, kNone };  // kNone: no wait and no second try.

class HubClient {
 public:
  HubClient(std::string model, HubOptions options);

  HubRevision List(Patience patience) const;
  HubFile Describe(const std::string& commit, const std::string& name) const;
  // From `offset` on, or from 0 if the server does not do ranges.
  void Download(const HubFile& file, int64_t offset, const ByteSink& sink) const;
  // Exactly these bytes, which lie inside the file.
  std::string Read(const HubFile& file, int64_t offset, int64_t count) const;

  // Calls `action` again, after doubling delays, while it throws kUnavailable; four times in all.
  void Retry(const std::function<void()>& action) const;

 private:
  struct Request;
  struct Response;

  std::string FileUrl(std::string_view commit, std::string_view name) const;
  Response Fetch(Request request) const;
  Response FetchWithinLimits(const Request& request) const;
  Response FetchOnce(const Request& request, bool with_token) const;
  [[noreturn]] void FailWithStatus(const Request& request, long status) const;

  std::string model_;
  HubOptions options_;
  mutable std::atomic<bool> token_refused_ = false;
};

}  // namespace hadal
