#include "base/error.h"
#include "text/json_text.h"
#include "text/prompt/turns.h"

namespace hadal {

// The models were trained on these very words, so they are part of the format.
std::string ResponseFormatText(const PromptPlan& plan) {
  const Conversation& conversation = plan.conversation;
  std::string_view wanted = conversation.response_schema;
  if (wanted.empty() && conversation.json_object && plan.format == ChatFormat::kV41) {
    wanted = R"({"type": "json_object"})";
  }
  if (!wanted.empty()) {
    const auto schema = ToPromptJson(wanted);
    if (!schema) Fail(ErrorCode::kInvalidArgument, "the response schema is not valid JSON");
    return "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to "
           "reply:\n" +
           *schema;
  }
  if (!conversation.json_object) return {};
  return "\n\nYou are a helpful assistant designed to output JSON.\n## Response Format:\n\n"
         "Reply with JSON object ONLY.";
}

}  // namespace hadal
