// Spells a reply as the items and events of OpenAI's Responses protocol.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "server/reply_writer.h"
#include "server/routes/responses_input.h"
#include "server/served_model.h"

namespace hadal {

// Is given the finished response before the client is.
using ResponseSink = std::function<void(const Json& response)>;

// `store` is empty if the response is not to be kept.
std::unique_ptr<ReplyWriter> MakeResponseWriter(const Field& body, const ServedModel& model,
                                                ClientTools tools, ResponseSink store);

// The id of the response whose output has this item.
std::string ResponseIdOfItem(std::string_view item_id);

}  // namespace hadal
