// Writes tools and tool calls in each generation's syntax.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "text/chat_format.h"
#include "text/conversation.h"
#include "text/prompt/prompt_text.h"

namespace hadal {

// What fills the slot of the tool instructions. Throws if a definition is not a JSON object.
std::string ListTools(CallSyntax syntax, std::span<const Tool> tools);

// The block that follows an assistant's content; nothing if there are no calls.
void WriteCalls(CallSyntax syntax, std::span<const ToolCall> calls, PromptText& out);

// The start of such a block, for the model to finish. With a `name`, up to that call's arguments.
void WriteForcedCall(CallSyntax syntax, std::string_view name, PromptText& out);

}  // namespace hadal
