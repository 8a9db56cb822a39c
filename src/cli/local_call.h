// Reads a request of the HTTP API for a model in this process, with no socket in between.
#pragma once

#include <string_view>

#include "server/reply_writer.h"
#include "server/served_model.h"

namespace hadal {

// `path` is such as "/v1/chat/completions". Throws as the route does, or kNotFound if no route of
// that path generates.
GenerationCall ReadLocalCall(std::string_view path, const Json& body, const ServedModel& model);

}  // namespace hadal
