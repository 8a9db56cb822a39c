// The only source file that includes Beast.
#include "server/http_parser.h"

#include <fmt/core.h>

#include <utility>

// After <utility>, which Asio 1.74 uses without including.
#include <boost/beast/core/buffers_range.hpp>
#include <boost/beast/http/parser.hpp>

namespace hadal {
namespace {

namespace http = boost::beast::http;

// Beast's own reserves all that the client says it will send. This grows only with what has come.
// NOLINTBEGIN(readability-identifier-naming): the names are Beast's.
struct GrowingBody {
  using value_type = std::string*;

  struct reader {
    template <typename Header>
    reader(Header& /*header*/, value_type& target) : body(target) {}

    void init(const boost::optional<uint64_t>& /*length*/, boost::beast::error_code& error) {
      error = {};
    }

    template <typename Buffers>
    size_t put(const Buffers& buffers, boost::beast::error_code& error) {
      const size_t old_size = body->size();
      for (const auto buffer : boost::beast::buffers_range_ref(buffers)) {
        body->append(static_cast<const char*>(buffer.data()), buffer.size());
      }
      error = {};
      return body->size() - old_size;
    }

    void finish(boost::beast::error_code& error) { error = {}; }

    value_type& body;
  };
};
// NOLINTEND(readability-identifier-naming)

HttpParser::Refusal RefusalOf(boost::beast::error_code error, const HttpLimits& limits) {
  if (error == http::error::body_limit) {
    return {413, fmt::format("the body exceeds the limit of {} bytes", limits.max_body_bytes)};
  }
  if (error == http::error::header_limit) {
    return {431, fmt::format("the headers exceed the limit of {} bytes", limits.max_header_bytes)};
  }
  return {400, "malformed HTTP request: " + error.message()};
}

}  // namespace

struct HttpParser::Beast : http::request_parser<GrowingBody> {};

HttpParser::HttpParser(const HttpLimits& limits, const std::string& client)
    : limits_(limits), request_{.client = client}, beast_(std::make_unique<Beast>()) {
  beast_->header_limit(limits.max_header_bytes);
  beast_->body_limit(limits.max_body_bytes);
  beast_->get().body() = &request_.body;
}

HttpParser::~HttpParser() = default;

bool HttpParser::done() const { return beast_->is_done(); }

size_t HttpParser::Put(std::string_view bytes) {
  size_t used = 0;
  while (used < bytes.size() && !done()) {
    boost::beast::error_code error;
    used += beast_->put(boost::asio::const_buffer(bytes.data() + used, bytes.size() - used), error);
    if (error == http::error::need_more) break;
    if (!has_head_ && (error || beast_->is_header_done())) ReadHead();
    if (error) throw RefusalOf(error, limits_);
  }
  return used;
}

void HttpParser::ReadHead() {
  has_head_ = true;
  const auto& head = beast_->get();
  framing_ = {.keep_alive = head.keep_alive(),
              .takes_chunks = head.version() >= 11,
              .head_only = head.method() == http::verb::head,
              .expects_continue = boost::beast::iequals(head[http::field::expect], "100-continue")};
  request_.method = framing_.head_only ? "GET" : std::string(head.method_string());
  request_.path = std::string(head.target().substr(0, head.target().find('?')));
  request_.authorization = std::string(head[http::field::authorization]);
  request_.x_api_key = std::string(head["x-api-key"]);
  request_.x_request_id = std::string(head["x-request-id"]);
  request_.content_encoding = std::string(head[http::field::content_encoding]);
  request_.origin = std::string(head[http::field::origin]);
  request_.access_control_request_headers =
      std::string(head[http::field::access_control_request_headers]);
}

std::string HttpReason(int status) {
  return std::string(http::obsolete_reason(http::int_to_status(status)));
}

}  // namespace hadal
