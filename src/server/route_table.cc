#include "server/route_table.h"

#include "server/chat_page.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

constexpr Route kRoutes[] = {
    {"", "GET", ChatPage},
    {"/chat/completions", "POST", ReadChatCompletion},
    {"/completions", "POST", ReadCompletion},
    {"/responses", "POST", ReadResponse},
    {"/responses/input_tokens", "POST", CountResponseTokens},
    {"/responses/", "GET, DELETE", GetOrDeleteResponse},
    {"/messages", "POST", ReadMessage, ErrorForm::kAnthropic},
    {"/messages/count_tokens", "POST", CountMessageTokens, ErrorForm::kAnthropic},
    {"/generate", "POST", ReadGenerate},
    {"/tokenize", "POST", Tokenize},
    {"/detokenize", "POST", Detokenize},
    {"/tokenizer_info", "GET", TokenizerInfo},
    {"/models", "GET", ListModels},
    {"/models/", "GET", DescribeModel},
    {"/health", "GET", Route::Probe::kHealth},
    {"/health_generate", "GET", Route::Probe::kHealth},
    {"/metrics", "GET", Route::Probe::kMetrics},
    {"/version", "GET", Version},
    {"/server_info", "GET", ServerInfo},
    {"/get_server_info", "GET", ServerInfo},
    {"/model_info", "GET", ModelInfo},
    {"/get_model_info", "GET", ModelInfo},
    {"/get_load", "GET", LoadList},
    {"/loads", "GET", Loads},
    {"/abort_request", "POST", Route::Abort{}},
    {"/flush_cache", "GET, POST", FlushCache},
    {"/reset_prefix_cache", "POST", FlushCache},
};

// DeepSeek serves its routes with and without /v1, and under /beta and /anthropic.
std::string_view WithoutBase(std::string_view path) {
  for (const std::string_view base : {"/anthropic/", "/beta/", "/v1/"}) {
    if (path.starts_with(base)) path.remove_prefix(base.size() - 1);
  }
  if (path.ends_with('/')) path.remove_suffix(1);
  return path;
}

}  // namespace

bool Route::Takes(std::string_view method) const {
  return method == methods.substr(0, methods.find(',')) ||
         method == methods.substr(methods.rfind(' ') + 1);
}

bool Route::IsOpenToAll() const {
  return std::holds_alternative<Probe>(action) || std::holds_alternative<Page>(action);
}

RouteMatch FindRoute(std::string_view path) {
  path = WithoutBase(path);
  for (const Route& route : kRoutes) {
    if (route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path) {
      return {.route = &route, .item = path.substr(route.path.size())};
    }
  }
  return {};
}

}  // namespace hadal
