#include "cli/local_call.h"

#include <nlohmann/json.hpp>
#include <variant>

#include "server/route_table.h"

namespace hadal {

GenerationCall ReadLocalCall(std::string_view path, const Json& body, const ServedModel& model) {
  if (const Route* route = FindRoute(path).route) {
    if (const auto* read = std::get_if<Route::Generate>(&route->action)) {
      return (*read)(Field(body), model);
    }
    if (const auto* read = std::get_if<Route::KeyedGenerate>(&route->action)) {
      return (*read)(Field(body), model, {});
    }
  }
  Fail(ErrorCode::kNotFound,
       "url: expected /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages, found "
       "'{}'",
       path.substr(0, 100));
}

}  // namespace hadal
