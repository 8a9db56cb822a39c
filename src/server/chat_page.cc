#include "server/chat_page.h"

namespace hadal {
namespace {

constexpr const char* kDocument =
#include "chat_page.inc"
    ;

// The browser loads nothing from elsewhere, and refuses to parse any string as markup.
constexpr const char* kHeaders =
    "Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'\r\n"
    "X-Content-Type-Options: nosniff\r\n"
    "Cache-Control: no-cache\r\n";

}  // namespace

HttpResponse ChatPage() {
  return {.content_type = "text/html; charset=utf-8", .headers = kHeaders, .body = kDocument};
}

}  // namespace hadal
