#include "server/chat_page.h"

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>

#include "server/generation.h"

namespace hadal {
namespace {

constexpr const char* kPageDocument =
#include "chat_page.inc"
    ;

constexpr std::string_view kNonceSlot = "SCRIPT_NONCE";

// The browser loads nothing from elsewhere, runs only the page's own script, and lets only
// DOMPurify parse a string as markup.
constexpr std::string_view kPageHeaders =
    "Content-Security-Policy: default-src 'none'; script-src 'nonce-{}'; "
    "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types dompurify\r\n"
    "X-Content-Type-Options: nosniff\r\n"
    "Cache-Control: no-cache\r\n";

}  // namespace

HttpResponse ChatPage() {
  const std::string nonce = RandomId("");
  std::string document = kPageDocument;
  document.replace(document.find(kNonceSlot), kNonceSlot.size(), nonce);
  return {.content_type = "text/html; charset=utf-8",
          .headers = fmt::format(kPageHeaders, nonce),
          .body = std::move(document)};
}

}  // namespace hadal
