#include "server/cors.h"

#include <algorithm>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"

namespace hadal {
namespace {

// No origin holds one of these, so they reduce both kinds of list to their items. The brackets of
// a JSON list are taken off first, because an IPv6 address has brackets of its own.
constexpr std::string_view kSeparators = ", \"\t\r\n";

// Spells an origin as a browser sends it.
std::string ReadOrigin(std::string_view text) {
  if (text == "*") return "*";
  std::string origin = AsciiLower(text);
  if (origin.ends_with('/')) origin.pop_back();
  const size_t scheme_end = origin.find("://");
  if (scheme_end == std::string::npos ||
      origin.find_first_of("/*?", scheme_end + 3) != std::string::npos) {
    Fail(ErrorCode::kInvalidArgument,
         "expected * or an origin such as http://localhost:3000, found '{}'", text);
  }
  for (const auto& [scheme, port] : {std::pair{"http:", ":80"}, std::pair{"https:", ":443"}}) {
    if (origin.starts_with(scheme) && origin.ends_with(port)) origin.resize(origin.rfind(':'));
  }
  return origin;
}

}  // namespace

CorsPolicy::CorsPolicy(std::string_view origins) {
  if (origins.starts_with('[') && origins.ends_with(']')) {
    origins = origins.substr(1, origins.size() - 2);
  }
  while (!origins.empty()) {
    const std::string_view item = origins.substr(0, origins.find_first_of(kSeparators));
    if (!item.empty()) origins_.push_back(ReadOrigin(item));
    origins.remove_prefix(std::min(item.size() + 1, origins.size()));
  }
}

bool CorsPolicy::Allows(std::string_view origin) const {
  return !origin.empty() && std::ranges::any_of(origins_, [origin](const std::string& allowed) {
    return allowed == "*" || allowed == origin;
  });
}

std::string CorsPolicy::ReplyHeaders(std::string_view origin) {
  return fmt::format(
      "Access-Control-Allow-Origin: {}\r\nAccess-Control-Expose-Headers: Retry-After, "
      "X-Request-Id, X-Hadal-Simulated\r\n"
      "Vary: Origin\r\n",
      origin);
}

std::string CorsPolicy::PreflightHeaders(std::string_view methods, std::string_view asked_headers) {
  return fmt::format(
      "Access-Control-Allow-Methods: {}\r\nAccess-Control-Allow-Headers: {}\r\n"
      "Access-Control-Max-Age: 600\r\n",
      methods, asked_headers);
}

}  // namespace hadal
