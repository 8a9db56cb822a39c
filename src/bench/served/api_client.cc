#include "bench/served/api_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"

namespace hadal {
namespace {

constexpr long kApiConnectSeconds = 10;
constexpr long kApiPageSeconds = 30;
constexpr size_t kMaxUnparsedBytes = size_t{64} << 20;
constexpr size_t kMaxQuotedBytes = 500;

std::string_view TrimBlanks(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

// Servers put it in different places.
std::string MessageOfRefusal(std::string_view body) {
  const auto reply = nlohmann::json::parse(body.substr(0, 8 * kMaxQuotedBytes), nullptr, false);
  for (const char* place : {"/error/message", "/error", "/message", "/detail"}) {
    const nlohmann::json::json_pointer pointer(place);
    if (reply.contains(pointer) && reply[pointer].is_string()) return reply[pointer];
  }
  return std::string(TrimBlanks(body.substr(0, kMaxQuotedBytes)));
}

}  // namespace

bool IsHttpUrl(std::string_view text) {
  const std::string start = AsciiLower(text.substr(0, 8));
  return start.starts_with("http://") || start.starts_with("https://");
}

// The state that libcurl's callbacks share.
struct ApiClient::Exchange {
  const StreamHandlers* stream = nullptr;  // Null: the whole body is left in `unparsed`.
  CURL* handle = nullptr;
  std::string unparsed;
  bool finished = false;  // By the stream's last event.
  bool hung_up = false;
  std::exception_ptr failure;  // An exception must not unwind through libcurl.

  long Status() const {
    long status = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  void TakeEvents() {
    size_t start = 0;
    for (size_t end = 0; !hung_up && (end = unparsed.find('\n', start)) != std::string::npos;
         start = end + 1) {
      const std::string_view line = std::string_view(unparsed).substr(start, end - start);
      if (!line.starts_with("data:")) continue;
      const std::string_view data = TrimBlanks(line.substr(5));
      finished = finished || data == "[DONE]";
      if (finished || data.empty()) continue;
      const nlohmann::json event = ParseJson(data, "an event from the server");
      if (event.contains("error") && !event["error"].is_null()) {
        Fail(ErrorCode::kUnavailable, "the server ended a reply: {}", MessageOfRefusal(data));
      }
      hung_up = !stream->on_event(event);
    }
    unparsed.erase(0, start);
  }

  static size_t OnHeader(char* data, size_t /*one*/, size_t size, Exchange* self) {
    const std::string_view line(data, size);
    const bool accepted = TrimBlanks(line).empty() && self->Status() == 200;
    if (accepted && self->stream != nullptr && self->stream->on_accepted) {
      self->stream->on_accepted();
    }
    return size;
  }

  static size_t OnBody(char* data, size_t /*one*/, size_t size, Exchange* self) {
    try {
      if (self->unparsed.append(data, size).size() > kMaxUnparsedBytes) {
        Fail(ErrorCode::kUnavailable, "the server sent more than {} bytes in one piece",
             kMaxUnparsedBytes);
      }
      if (self->stream != nullptr && self->Status() == 200) self->TakeEvents();
    } catch (...) {
      self->failure = std::current_exception();
    }
    return self->failure || self->hung_up ? 0 : size;
  }

  static int OnProgress(Exchange* self, curl_off_t /*to_get*/, curl_off_t /*got*/,
                        curl_off_t /*to_send*/, curl_off_t /*sent*/) {
    if (self->stream != nullptr && self->stream->is_cancelled && self->stream->is_cancelled()) {
      self->hung_up = true;
    }
    return self->hung_up ? 1 : 0;
  }
};

ApiClient::ApiClient(std::string url, std::string_view api_key)
    : url_(std::move(url)), api_key_(TrimBlanks(api_key)) {
  [[maybe_unused]] static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  while (url_.ends_with('/')) url_.pop_back();
  if (url_.ends_with("/v1")) url_.resize(url_.rfind('/'));
  if (std::ranges::any_of(api_key_, [](unsigned char c) { return c < ' '; })) {
    Fail(ErrorCode::kInvalidArgument, "the API key holds a control character");
  }
}

ListedModel ApiClient::FindModel(const std::string& name) const {
  Exchange exchange;
  Perform("/v1/models", "", exchange);
  const nlohmann::json listing = ParseJson(exchange.unparsed, url_ + "/v1/models");
  if (listing.contains("data")) {
    for (const nlohmann::json& card : listing["data"]) {
      if (!card.contains("id") || !card["id"].is_string()) continue;
      ListedModel model = {.id = card["id"]};
      if (!name.empty() && model.id != name) continue;
      if (card.contains("max_model_len") && card["max_model_len"].is_number_integer()) {
        model.context_length = card["max_model_len"].get<int>();
      }
      return model;
    }
  }
  // A server may answer to names that it does not list.
  if (name.empty()) Fail(ErrorCode::kUnavailable, "{}/v1/models lists no model", url_);
  return {.id = name};
}

void ApiClient::Stream(std::string_view path, const nlohmann::json& body,
                       const StreamHandlers& handlers) const {
  Exchange exchange = {.stream = &handlers};
  Perform(path, body.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), exchange);
  if (!exchange.finished && !exchange.hung_up) {
    Fail(ErrorCode::kUnavailable, "{}{}: the reply is not a complete stream of events", url_, path);
  }
}

std::optional<std::string> ApiClient::GetPage(std::string_view path) const {
  Exchange exchange;
  try {
    Perform(path, "", exchange);
  } catch (const Error&) {
    return std::nullopt;
  }
  return std::move(exchange.unparsed);
}

void ApiClient::Perform(std::string_view path, const std::string& body, Exchange& exchange) const {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(),
                                                                 curl_easy_cleanup);
  HADAL_CHECK(curl != nullptr);
  // Without the second, libcurl would wait for leave to send a large body.
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(curl_slist_append(nullptr, "Content-Type: application/json"), "Expect:"),
      curl_slist_free_all);
  exchange.handle = curl.get();
  const std::string url = url_ + std::string(path);
  std::array<char, CURL_ERROR_SIZE> reason{};
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl.get(), option, value);
  };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TCP_KEEPALIVE, 1L);
  set(CURLOPT_CONNECTTIMEOUT, kApiConnectSeconds);
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_HEADERFUNCTION, &Exchange::OnHeader);
  set(CURLOPT_HEADERDATA, &exchange);
  set(CURLOPT_WRITEFUNCTION, &Exchange::OnBody);
  set(CURLOPT_WRITEDATA, &exchange);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, &Exchange::OnProgress);
  set(CURLOPT_XFERINFODATA, &exchange);
  // A proxy's loopback interface is not ours.
  if (url.starts_with("http://127.0.0.1:") || url.starts_with("http://localhost:")) {
    set(CURLOPT_NOPROXY, "*");
  }
  // Only a reply that is being generated may take long.
  if (exchange.stream == nullptr) set(CURLOPT_TIMEOUT, kApiPageSeconds);
  if (!body.empty()) set(CURLOPT_POSTFIELDS, body.c_str());
  if (!api_key_.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, api_key_.c_str());
  }

  const CURLcode result = curl_easy_perform(curl.get());
  if (exchange.failure) std::rethrow_exception(exchange.failure);
  if (result != CURLE_OK && !exchange.hung_up) {
    Fail(ErrorCode::kUnavailable, "{}: {}", url,
         reason[0] != '\0' ? reason.data() : curl_easy_strerror(result));
  }
  if (const long status = exchange.Status(); status != 200 && !exchange.hung_up) {
    Fail(status == 400 || status == 422 ? ErrorCode::kInvalidArgument : ErrorCode::kUnavailable,
         "{} answered {}: {}{}", url, status, MessageOfRefusal(exchange.unparsed),
         status == 401 ? "; set --api-key or HADAL_API_KEY" : "");
  }
}

}  // namespace hadal
