#include "server/dispatcher.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <variant>

#include "base/ascii.h"
#include "server/api_error.h"
#include "server/chat_page.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

constexpr size_t kLargeBodyBytes = 128 << 10;

// DeepSeek serves its routes with and without /v1, and under /beta and /anthropic.
std::string_view WithoutBase(std::string_view path) {
  for (const std::string_view base : {"/anthropic/", "/beta/", "/v1/"}) {
    if (path.starts_with(base)) path.remove_prefix(base.size() - 1);
  }
  if (path.ends_with('/')) path.remove_suffix(1);
  return path;
}

// The time that it takes says nothing about where the two differ.
bool IsSameSecret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ secret[i % secret.size()];
  return difference == 0;
}

std::string_view BearerToken(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  if (AsciiLower(authorization.substr(0, kScheme.size())) != kScheme) return "";
  return authorization.substr(kScheme.size());
}

// An id that no reply has is no error, since the reply may just have ended.
Json AbortRequest(const Field& body, GenerationRunner& runner) {
  const Field rid = body["rid"];
  const bool all = body["abort_all"].Bool().value_or(false);
  if (!all && rid.IsBlank()) rid.Expected("the id of a request, unless abort_all is true");
  runner.Abort(all ? std::nullopt : std::optional(ReadRequestId(rid)));
  return {{"success", true}};
}

}  // namespace

struct Dispatcher::Route {
  // Probes need no key, and are answered on the socket thread however busy the workers are.
  using Probe = HttpResponse (Dispatcher::*)() const;
  using Page = HttpResponse (*)();  // Likewise.
  using Report = Json (*)(const ServedModel&);
  using Command = Json (*)(ServedModel&);
  using Query = Json (*)(const Field& body, const ServedModel&);
  using Control = Json (*)(const Field& body, GenerationRunner&);
  using Generate = GenerationCall (*)(const Field& body, const ServedModel&);

  std::string_view path;
  std::string_view methods;
  std::variant<Probe, Page, Report, Command, Query, Control, Generate> action;
  ErrorForm form = ErrorForm::kOpenAi;
};

const Dispatcher::Route* Dispatcher::FindRoute(std::string_view path) {
  static constexpr Route kRoutes[] = {
      {"", "GET", ChatPage},
      {"/chat/completions", "POST", ReadChatCompletion},
      {"/completions", "POST", ReadCompletion},
      {"/responses", "POST", ReadResponse},
      {"/messages", "POST", ReadMessage, ErrorForm::kAnthropic},
      {"/messages/count_tokens", "POST", CountMessageTokens, ErrorForm::kAnthropic},
      {"/generate", "POST", ReadGenerate},
      {"/tokenize", "POST", Tokenize},
      {"/detokenize", "POST", Detokenize},
      {"/models", "GET", ListModels},
      {"/models/", "GET", DescribeModel},
      {"/health", "GET", &Dispatcher::Health},
      {"/health_generate", "GET", &Dispatcher::Health},
      {"/metrics", "GET", &Dispatcher::Metrics},
      {"/version", "GET", Version},
      {"/server_info", "GET", ServerInfo},
      {"/get_server_info", "GET", ServerInfo},
      {"/model_info", "GET", ModelInfo},
      {"/get_model_info", "GET", ModelInfo},
      {"/get_load", "GET", LoadList},
      {"/loads", "GET", Loads},
      {"/abort_request", "POST", AbortRequest},
      {"/flush_cache", "GET, POST", FlushCache},
      {"/reset_prefix_cache", "POST", FlushCache},
  };
  path = WithoutBase(path);
  const auto* found = std::ranges::find_if(kRoutes, [path](const Route& route) {
    return route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path;
  });
  return found == std::end(kRoutes) ? nullptr : found;
}

Dispatcher::Dispatcher(ServedModel& model, GenerationRunner& runner, DispatcherOptions options)
    : model_(model), runner_(runner), options_(std::move(options)) {}

void Dispatcher::Handle(HttpRequest request, std::shared_ptr<HttpReply> reply) {
  if (options_.cors.Allows(request.origin)) {
    reply->SetHeaders(CorsPolicy::ReplyHeaders(request.origin));
  }
  const Route* route = FindRoute(request.path);
  if (route == nullptr) {
    return reply->Send(Refusal(404, fmt::format("there is no route {}", request.path)));
  }
  if (request.method == "OPTIONS" && !request.origin.empty()) {
    return reply->Send(Preflight(request, *route));
  }
  if (!route->methods.starts_with(request.method) && !route->methods.ends_with(request.method)) {
    HttpResponse response = ErrorResponse(
        {.status = 405, .message = fmt::format("{} takes {}", request.path, route->methods)},
        route->form);
    response.headers = fmt::format("Allow: {}\r\n", route->methods);
    return reply->Send(std::move(response));
  }
  if (const auto* probe = std::get_if<Route::Probe>(&route->action)) {
    return reply->Send((this->**probe)());
  }
  if (const auto* page = std::get_if<Route::Page>(&route->action)) return reply->Send((*page)());
  if (!IsAuthorized(request)) {
    const ApiError error = {
        .status = 401,
        .message = "the API key is missing or wrong; send it as a bearer token or in x-api-key",
        .code = "invalid_api_key"};
    return reply->Send(ErrorResponse(error, route->form));
  }
  Enqueue(*route, std::move(request.body), reply);
}

HttpResponse Dispatcher::Refusal(int status, std::string_view message) {
  return ErrorResponse({.status = status, .message = std::string(message)}, ErrorForm::kOpenAi);
}

bool Dispatcher::IsAuthorized(const HttpRequest& request) const {
  return options_.api_key.empty() || IsSameSecret(request.x_api_key, options_.api_key) ||
         IsSameSecret(BearerToken(request.authorization), options_.api_key);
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

void Dispatcher::Enqueue(const Route& route, std::string body,
                         const std::shared_ptr<HttpReply>& reply) {
  Lane& lane = body.size() > kLargeBodyBytes ? large_bodies_ : small_bodies_;
  if (lane.waiting_bytes + body.size() > options_.max_waiting_bytes) {
    const Error error(ErrorCode::kOverloaded,
                      "too many requests are waiting to be read; try again");
    return reply->Send(ErrorResponse(ToApiError(error), route.form));
  }
  lane.waiting_bytes += body.size();
  lane.workers.Post([this, &lane, &route, body = std::move(body), reply] {
    try {
      Answer(route, body, reply);
    } catch (const std::exception& error) {
      reply->Send(ErrorResponse(ToApiError(error), route.form));
    }
    lane.waiting_bytes -= body.size();
  });
}

void Dispatcher::Answer(const Route& route, std::string_view body,
                        const std::shared_ptr<HttpReply>& reply) {
  if (const auto* report = std::get_if<Route::Report>(&route.action)) {
    return reply->Send({.body = Dump((*report)(model_))});
  }
  if (const auto* command = std::get_if<Route::Command>(&route.action)) {
    return reply->Send({.body = Dump((*command)(model_))});
  }
  const Json json = ParseClientJson(body, "the body");
  if (const auto* query = std::get_if<Route::Query>(&route.action)) {
    return reply->Send({.body = Dump((*query)(Field(json), model_))});
  }
  if (const auto* control = std::get_if<Route::Control>(&route.action)) {
    return reply->Send({.body = Dump((*control)(Field(json), runner_))});
  }
  GenerationCall call = std::get<Route::Generate>(route.action)(Field(json), model_);
  std::unique_ptr<GenerationListener> listener = MakeHttpListener(call, route.form, reply);
  reply->OnDisconnect(runner_.Start(std::move(call.request), std::move(listener)));
}

}  // namespace hadal
