// Which web pages a browser may let call the server (CORS). Any thread may use a const policy.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hadal {

class CorsPolicy {
 public:
  // Allows no page.
  CorsPolicy() = default;
  // Takes origins such as http://localhost:3000, or *, between commas or as a JSON list. Throws
  // kInvalidArgument.
  explicit CorsPolicy(std::string_view origins);

  bool Allows(std::string_view origin) const;

  // Header lines, each ending in CRLF: for every reply to an allowed origin, and in addition for
  // the reply to its preflight.
  static std::string ReplyHeaders(std::string_view origin);
  static std::string PreflightHeaders(std::string_view methods, std::string_view asked_headers);

 private:
  std::vector<std::string> origins_;  // In lower case.
};

}  // namespace hadal
