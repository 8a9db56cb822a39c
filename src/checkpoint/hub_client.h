// The requests that Hadal makes of the Hub about one model. Any thread may make them.
//
// Redirects are followed, and the token goes only to the endpoint itself. A failure that may pass
// is kUnavailable.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/hub.h"

namespace hadal {

struct HubRevision {
  std::string commit;
  std::vector<std::string> files;
};

struct HubFile {
  std::string name;
  std::string commit;
  std::string etag;  // A hash of the contents, in hexadecimal.
  int64_t size_bytes = 0;
};

// Takes the next bytes of a file, and their position in it.
using ByteSink = std::function<void(int64_t offset, std::string_view bytes)>;

class HubClient {
 public:
  HubClient(std::string model, HubOptions options);

  HubRevision List() const;
  HubFile Describe(const std::string& commit, const std::string& name) const;
  // From `offset` on, or from 0 if the server does not do ranges.
  void Download(const HubFile& file, int64_t offset, const ByteSink& sink) const;

 private:
  struct Request;
  struct Response;

  std::string FileUrl(std::string_view commit, std::string_view name) const;
  Response Fetch(Request request) const;
  Response FetchOnce(const Request& request) const;
  [[noreturn]] void FailWithStatus(const Request& request, long status) const;

  std::string model_;
  HubOptions options_;
};

}  // namespace hadal
