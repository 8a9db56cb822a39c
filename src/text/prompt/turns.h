// Writes a conversation's turns, from the first token to the cue for the reply.
#pragma once

#include <span>
#include <vector>

#include "text/chat_format.h"
#include "text/conversation.h"
#include "text/fixed_texts.h"
#include "text/output_parser.h"
#include "text/prompt/prompt_text.h"

namespace hadal {

// A checked conversation, with what the format makes of its options.
struct PromptPlan {
  ChatFormat format;
  const Conversation& conversation;
  const FixedTexts& texts;
  std::span<const Message> history;  // Without the message that is being continued.
  const Message* continued;          // Or null.
  bool shows_tools;
  bool thinking;
};

// Both return the state in which the prompt leaves the reply.
// V3 to V4.1, whose turns start with <｜User｜> and <｜Assistant｜>.
ReplyStart WriteMarkedTurns(const PromptPlan& plan, PromptText& out);
// V2 and ChatML, which name each role in words, and have neither thinking nor tools.
ReplyStart WriteLabelledTurns(const PromptPlan& plan, PromptText& out);

// What follows the system text when the reply is to be JSON; otherwise empty.
std::string ResponseFormatText(const PromptPlan& plan);

}  // namespace hadal
