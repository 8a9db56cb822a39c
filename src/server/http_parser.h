// Reads one HTTP request from bytes that come in pieces. Beast does the work.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "server/http.h"

namespace hadal {

// What the head of a request says about its transport.
struct HttpFraming {
  bool keep_alive = true;
  bool takes_chunks = true;  // HTTP/1.0 does not.
  bool head_only = false;
  bool expects_continue = false;
};

class HttpParser {
 public:
  struct Refusal {
    int status;
    std::string message;
  };

  HttpParser(const HttpLimits& limits, const std::string& client);
  ~HttpParser();

  // Returns how much of `bytes` it has taken, which is never more than the rest of the request. The
  // next call must begin with what was left. Throws Refusal.
  size_t Put(std::string_view bytes);

  bool has_head() const { return has_head_; }
  bool done() const;
  HttpRequest& request() { return request_; }
  const HttpFraming& framing() const { return framing_; }

 private:
  struct Beast;

  void ReadHead();

  const HttpLimits& limits_;
  HttpRequest request_;
  HttpFraming framing_;
  bool has_head_ = false;
  std::unique_ptr<Beast> beast_;
};

// Such as "Not Found".
std::string HttpReason(int status);

}  // namespace hadal
