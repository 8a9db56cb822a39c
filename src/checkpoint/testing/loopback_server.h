// A minimal HTTP server on a free loopback port, which answers one connection at a time.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace hadal {

class LoopbackServer {
 public:
  // Takes a request's line and headers, and returns the bytes to send before closing.
  using Handler = std::function<std::string(const std::string& request)>;

  explicit LoopbackServer(Handler handler);
  LoopbackServer(const LoopbackServer&) = delete;
  LoopbackServer& operator=(const LoopbackServer&) = delete;
  ~LoopbackServer();

  const std::string& url() const { return url_; }

  // How many of the requests so far hold `part`.
  int CountRequests(std::string_view part) const;

 private:
  void Answer(int connection);

  Handler handler_;
  int listener_;
  std::string url_;
  mutable std::mutex mutex_;
  std::vector<std::string> requests_;
  std::thread thread_;
};

}  // namespace hadal
