#include <string>

#include "text/markers.h"
#include "text/prompt/turns.h"
#include "text/scan.h"

namespace hadal {
namespace {

void WriteV2Turn(Role role, std::string_view text, PromptText& out) {
  if (role == Role::kAssistant) {
    out.Markup("Assistant: ").Text(text).Markup(marker::kEos);
  } else {
    out.Markup(role == Role::kUser ? "User: " : "").Text(text).Markup("\n\n");
  }
}

void OpenChatMlTurn(Role role, PromptText& out) {
  out.Markup(marker::kChatMlBegin);
  out.Markup(role == Role::kAssistant ? "assistant\n"
             : role == Role::kUser    ? "user\n"
                                      : "system\n");
}

void WriteTurn(ChatFormat format, Role role, std::string_view text, PromptText& out) {
  if (format == ChatFormat::kV2) return WriteV2Turn(role, text, out);
  OpenChatMlTurn(role, out);
  out.Text(text).Markup(marker::kChatMlEnd).Markup("\n");
}

}  // namespace

ReplyStart WriteLabelledTurns(const PromptPlan& plan, PromptText& out) {
  const bool v2 = plan.format == ChatFormat::kV2;
  if (v2) out.Markup(marker::kBos);

  std::span<const Message> history = plan.history;
  const bool has_system = !history.empty() && history.front().role == Role::kSystem;
  const std::string& system = has_system ? history.front().content : plan.texts.default_system;
  const std::string response_format = ResponseFormatText(plan);
  if (has_system || !system.empty()) {
    WriteTurn(plan.format, Role::kSystem, system + response_format, out);
  } else if (!response_format.empty()) {
    WriteTurn(plan.format, Role::kSystem, TrimSpace(response_format), out);
  }
  for (const Message& message : history.subspan(has_system ? 1 : 0)) {
    WriteTurn(plan.format, message.role, message.content, out);
  }

  if (v2) {
    out.Markup("Assistant:");
  } else {
    OpenChatMlTurn(Role::kAssistant, out);
  }
  if (plan.continued == nullptr || plan.continued->content.empty()) {
    return v2 ? ReplyStart::kAfterColon : ReplyStart::kAnswer;
  }
  out.Markup(v2 ? " " : "").Text(plan.continued->content);
  return ReplyStart::kVerbatim;
}

}  // namespace hadal
