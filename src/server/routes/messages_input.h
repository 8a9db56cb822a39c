// Reads the conversation of a request in Anthropic's Messages protocol.
#pragma once

#include "server/request_json.h"
#include "server/served_model.h"
#include "text/conversation.h"

namespace hadal {

Conversation ReadMessagesConversation(const Field& body, const ServedModel& model);

}  // namespace hadal
