#include "server/front_door.h"

#include <utility>
#include <variant>

#include "base/ascii.h"

namespace hadal {
namespace {

// A browser sends this without the key.
bool IsPreflight(const HttpRequest& request) {
  return request.method == "OPTIONS" && !request.origin.empty();
}

}  // namespace

void Visit::Send(HttpResponse response) const {
  record->End(response.status);
  reply->Send(std::move(response));
}

void Visit::Fail(const ApiError& error) const {
  record->End(error);
  reply->Send(ErrorResponse(error, route.form));
}

FrontDoor::FrontDoor(AccessOptions options, std::string headers)
    : options_(std::move(options)),
      headers_(std::move(headers)),
      traffic_(std::make_shared<TrafficMetrics>(options_.api_keys.Names())) {}

std::optional<HttpResponse> FrontDoor::Screen(const HttpRequest& head) {
  const Entry entry = Look(head);
  std::optional<ApiError> fault = FindFault(head, entry);
  // These need no key, so their bodies must not be kept.
  if (!fault && !entry.key_name) fault = {.status = 400, .message = "this request takes no body"};
  if (!fault) return std::nullopt;
  return Refuse(head, entry, *fault);
}

void FrontDoor::Handle(HttpRequest request, std::shared_ptr<HttpReply> reply) {
  const Entry entry = Look(request);
  if (const std::optional<ApiError> fault = FindFault(request, entry)) {
    return reply->Send(Refuse(request, entry, *fault));
  }
  std::shared_ptr<RequestRecord> record = OpenRecord(request, entry);
  reply->SetHeaders(HeadersFor(request, *record));
  Visit visit = {.route = *entry.match.route,
                 .caller = {.key_name = entry.key_name.value_or(""),
                            .method = request.method,
                            .item = std::string(entry.match.item)},
                 .body = std::move(request.body),
                 .reply = std::move(reply),
                 .record = std::move(record)};
  if (!IsPreflight(request)) return Serve(std::move(visit));
  visit.Send({.headers = CorsPolicy::PreflightHeaders(visit.route.methods,
                                                      request.access_control_request_headers)});
}

HttpResponse FrontDoor::Refusal(const HttpRequest& head, int status, std::string_view message) {
  return Refuse(head, Look(head), {.status = status, .message = std::string(message)});
}

// A proxy in front may or may not take the root path off.
FrontDoor::Entry FrontDoor::Look(const HttpRequest& request) const {
  Entry entry = {.key_name = options_.api_keys.Identify(request.authorization, request.x_api_key)};
  const std::string_view path = request.path;
  if (path.starts_with(options_.root_path) && !path.empty()) {
    entry.match = FindRoute(path.substr(options_.root_path.size()));
  }
  if (entry.match.route == nullptr && !path.empty()) entry.match = FindRoute(path);
  return entry;
}

std::optional<ApiError> FrontDoor::FindFault(const HttpRequest& request, const Entry& entry) const {
  const Route* route = entry.match.route;
  if (route == nullptr) {
    return ApiError{.status = 404, .message = fmt::format("there is no route {}", request.path)};
  }
  if (IsPreflight(request)) {
    if (options_.cors.Allows(request.origin)) return std::nullopt;
    return ApiError{
        .status = 403,
        .message = fmt::format("{} is not among the --allowed-origins", request.origin)};
  }
  if (!route->Takes(request.method)) {
    return ApiError{.status = 405,
                    .message = fmt::format("{} takes {}", request.path, route->methods)};
  }
  if (!entry.key_name && !route->IsOpenToAll()) {
    return ApiError{
        .status = 401,
        .message = "the API key is missing or wrong; send it as a bearer token or in x-api-key",
        .code = "invalid_api_key"};
  }
  if (!request.content_encoding.empty() && AsciiLower(request.content_encoding) != "identity") {
    return ApiError{.status = 415,
                    .message = fmt::format("Content-Encoding: {} is not supported; send the body "
                                           "uncompressed",
                                           request.content_encoding),
                    .code = "unsupported"};
  }
  return FindObstacle(*route);
}

std::shared_ptr<RequestRecord> FrontDoor::OpenRecord(const HttpRequest& request,
                                                     const Entry& entry) const {
  const Route* route = entry.match.route;
  // Monitors ask every few seconds, and a connection that is turned away has made no request.
  const bool is_routine =
      route != nullptr ? std::holds_alternative<Route::Probe>(route->action) : request.path.empty();
  RequestRecord::Labels labels = {.route = "unknown",
                                  .key_name = entry.key_name.value_or(""),
                                  .level = is_routine ? LogLevel::kDebug : options_.request_level,
                                  .with_text = options_.log_requests};
  if (route != nullptr) labels.route = route->path.empty() ? "/" : route->path;
  return std::make_shared<RequestRecord>(request, std::move(labels), traffic_);
}

std::string FrontDoor::HeadersFor(const HttpRequest& request, const RequestRecord& record) const {
  const bool is_allowed = options_.cors.Allows(request.origin);
  return fmt::format("X-Request-Id: {}\r\n{}{}", record.id(), headers_,
                     is_allowed ? CorsPolicy::ReplyHeaders(request.origin) : "");
}

HttpResponse FrontDoor::Refuse(const HttpRequest& request, const Entry& entry,
                               const ApiError& error) const {
  const Route* route = entry.match.route;
  const std::shared_ptr<RequestRecord> record = OpenRecord(request, entry);
  record->End(error);
  HttpResponse response = ErrorResponse(error, route != nullptr ? route->form : ErrorForm::kOpenAi);
  response.headers += HeadersFor(request, *record);
  if (route != nullptr && error.status == 405) {
    response.headers += fmt::format("Allow: {}\r\n", route->methods);
  }
  if (error.status == 503) response.headers += "Retry-After: 5\r\n";
  return response;
}

}  // namespace hadal
