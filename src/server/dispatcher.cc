#include "server/dispatcher.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <variant>

#include "server/api_error.h"

namespace hadal {
namespace {

constexpr size_t kLargeBodyBytes = 128 << 10;

// An id that no reply has is no error, since the reply may just have ended.
Json AbortRequest(const Field& body, GenerationRunner& runner) {
  const Field rid = body["rid"];
  const bool all = body["abort_all"].Bool().value_or(false);
  if (!all && rid.IsBlank()) rid.Expected("the id of a request, unless abort_all is true");
  runner.Abort(all ? std::nullopt : std::optional(ReadRequestId(rid)));
  return {{"success", true}};
}

}  // namespace

Dispatcher::Dispatcher(ServedModel& model, GenerationRunner& runner, DispatcherOptions options)
    : model_(model), runner_(runner), options_(std::move(options)) {}

void Dispatcher::Handle(HttpRequest request, std::shared_ptr<HttpReply> reply) {
  if (options_.cors.Allows(request.origin)) {
    reply->SetHeaders(CorsPolicy::ReplyHeaders(request.origin));
  }
  const auto [route, item] = FindRoute(request.path);
  if (route == nullptr) {
    return reply->Send(Refusal(404, fmt::format("there is no route {}", request.path)));
  }
  if (request.method == "OPTIONS" && !request.origin.empty()) {
    return reply->Send(Preflight(request, *route));
  }
  if (!route->Takes(request.method)) {
    HttpResponse response = ErrorResponse(
        {.status = 405, .message = fmt::format("{} takes {}", request.path, route->methods)},
        route->form);
    response.headers = fmt::format("Allow: {}\r\n", route->methods);
    return reply->Send(std::move(response));
  }
  if (const auto* probe = std::get_if<Route::Probe>(&route->action)) {
    return reply->Send(*probe == Route::Probe::kHealth ? Health() : Metrics());
  }
  if (const auto* page = std::get_if<Route::Page>(&route->action)) return reply->Send((*page)());
  const auto key_name = options_.api_keys.Identify(request.authorization, request.x_api_key);
  if (!key_name) {
    const ApiError error = {
        .status = 401,
        .message = "the API key is missing or wrong; send it as a bearer token or in x-api-key",
        .code = "invalid_api_key"};
    return reply->Send(ErrorResponse(error, route->form));
  }
  Enqueue(*route, {*key_name, request.method, std::string(item)}, std::move(request.body), reply);
}

HttpResponse Dispatcher::Refusal(int status, std::string_view message) {
  return ErrorResponse({.status = status, .message = std::string(message)}, ErrorForm::kOpenAi);
}

// A browser sends this without the key.
HttpResponse Dispatcher::Preflight(const HttpRequest& request, const Route& route) {
  if (!options_.cors.Allows(request.origin)) {
    return Refusal(403, fmt::format("{} is not among the --allowed-origins", request.origin));
  }
  return {.headers =
              CorsPolicy::PreflightHeaders(route.methods, request.access_control_request_headers)};
}

HttpResponse Dispatcher::Health() const {
  const EngineHealth health = model_.engine().Health();
  if (health.failed) return {.status = 503, .body = R"({"status":"failed"})"};
  if (health.stalled > options_.longest_healthy_stall) {
    return {.status = 503, .body = R"({"status":"stalled"})"};
  }
  return {.body = R"({"status":"ok"})"};
}

HttpResponse Dispatcher::Metrics() const {
  const Engine& engine = model_.engine();
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .body = RenderMetrics(model_.name(), engine.info(), engine.Stats(), runner_.metrics())};
}

void Dispatcher::Enqueue(const Route& route, const Caller& caller, std::string body,
                         const std::shared_ptr<HttpReply>& reply) {
  Lane& lane = body.size() > kLargeBodyBytes ? large_bodies_ : small_bodies_;
  if (lane.waiting_bytes + body.size() > options_.max_waiting_bytes) {
    const Error error(ErrorCode::kOverloaded,
                      "too many requests are waiting to be read; try again");
    return reply->Send(ErrorResponse(ToApiError(error), route.form));
  }
  lane.waiting_bytes += body.size();
  lane.workers.Post([this, &lane, &route, caller, body = std::move(body), reply] {
    try {
      Answer(route, caller, body, reply);
    } catch (const std::exception& error) {
      reply->Send(ErrorResponse(ToApiError(error), route.form));
    }
    lane.waiting_bytes -= body.size();
  });
}

void Dispatcher::Answer(const Route& route, const Caller& caller, std::string_view body,
                        const std::shared_ptr<HttpReply>& reply) {
  if (const auto* report = std::get_if<Route::Report>(&route.action)) {
    return reply->Send({.body = Dump((*report)(model_))});
  }
  if (const auto* command = std::get_if<Route::Command>(&route.action)) {
    return reply->Send({.body = Dump((*command)(model_))});
  }
  if (const auto* resource = std::get_if<Route::Resource>(&route.action)) {
    return reply->Send({.body = Dump((*resource)(model_, caller))});
  }
  const Json json = ParseClientJson(body, "the body");
  if (const auto* query = std::get_if<Route::Query>(&route.action)) {
    return reply->Send({.body = Dump((*query)(Field(json), model_))});
  }
  if (const auto* query = std::get_if<Route::KeyedQuery>(&route.action)) {
    return reply->Send({.body = Dump((*query)(Field(json), model_, caller))});
  }
  if (std::holds_alternative<Route::Abort>(route.action)) {
    return reply->Send({.body = Dump(AbortRequest(Field(json), runner_))});
  }
  const auto* keyed = std::get_if<Route::KeyedGenerate>(&route.action);
  GenerationCall call = keyed != nullptr
                            ? (*keyed)(Field(json), model_, caller)
                            : std::get<Route::Generate>(route.action)(Field(json), model_);
  std::unique_ptr<GenerationListener> listener = MakeHttpListener(call, route.form, reply);
  reply->OnDisconnect(runner_.Start(std::move(call.request), std::move(listener)));
}

}  // namespace hadal
