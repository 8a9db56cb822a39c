#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/markers.h"
#include "text/prompt/call_writer.h"
#include "text/prompt/turns.h"
#include "text/scan.h"

namespace hadal {
namespace {

using Turns = std::vector<const Message*>;

// No format has call ids, so the model can match results to calls only by their order. Sorts the
// results among the places that they hold in `turns`; those with unknown ids go last.
void SortResults(const Message& assistant, std::span<const Message*> turns) {
  std::unordered_map<std::string_view, size_t> order;
  for (const ToolCall& call : assistant.tool_calls) order.try_emplace(call.id, order.size());
  std::multimap<size_t, const Message*> results;
  for (const Message* turn : turns) {
    if (turn->role != Role::kTool) continue;
    const auto call = order.find(turn->tool_call_id);
    results.emplace(call == order.end() ? order.size() : call->second, turn);
  }
  auto next = results.begin();
  for (const Message*& turn : turns) {
    if (turn->role == Role::kTool) turn = (next++)->second;
  }
}

class TurnWriter {
 public:
  TurnWriter(const PromptPlan& plan, PromptText& out)
      : plan_(plan), format_(plan.format), traits_(TraitsOf(plan.format)), out_(out) {}

  ReplyStart Write() {
    WriteSystem();
    const Turns turns = CollectTurns();
    const size_t first_with_reasoning = FirstWithReasoning(turns);
    for (size_t i = 0; i < turns.size(); ++i) {
      const Message& turn = *turns[i];
      if (turn.role != Role::kTool) CloseResults();
      if (turn.role == Role::kAssistant) {
        WriteAssistant(turn, i >= first_with_reasoning);
      } else if (turn.role == Role::kTool) {
        WriteResult(turn.content);
      } else if (turn.role == Role::kUser) {
        WriteUser(turn.content);
      } else {
        out_.Markup(marker::kLatestReminder).Text(turn.content);
      }
      if (turn.lists_tools) WriteTools();
      previous_ = turn.role;
      task_ = turn.task;
    }
    CloseResults();
    return WriteCue();
  }

 private:
  // System texts go to the front, wherever they stood.
  bool IsSystem(const Message& message) const {
    return message.role == Role::kSystem ||
           (message.role == Role::kLatestReminder && format_ != ChatFormat::kV4);
  }

  bool AfterUserOrResult() const { return previous_ == Role::kUser || previous_ == Role::kTool; }

  void WriteSystem() {
    out_.Markup(marker::kBos);
    if (plan_.thinking) {
      out_.Markup(plan_.texts.effort[static_cast<size_t>(plan_.conversation.effort)]);
    }
    std::string_view separator;
    for (const Message& message : plan_.history) {
      if (!IsSystem(message)) continue;
      out_.Markup(separator).Text(message.content);
      separator = "\n\n";
    }
    if (std::ranges::none_of(plan_.history, &Message::lists_tools)) WriteTools();
    out_.Text(ResponseFormatText(plan_.conversation));
  }

  void WriteTools() {
    if (plan_.tools.empty() || std::exchange(tools_written_, true)) return;
    const std::string list = ListTools(traits_.calls, plan_.tools);
    out_.Markup("\n\n");
    for (std::string_view text = plan_.texts.tool_instructions; !text.empty();) {
      out_.Markup(Take(text, text.find(kToolsSlot)));
      if (ConsumePrefix(text, kToolsSlot)) out_.Text(list);
    }
  }

  Turns CollectTurns() const {
    Turns turns;
    for (const Message& message : plan_.history) {
      if (!IsSystem(message)) turns.push_back(&message);
    }
    const auto is_assistant = [](const Message* turn) { return turn->role == Role::kAssistant; };
    for (auto turn = std::ranges::find_if(turns, is_assistant); turn != turns.end();) {
      const auto next = std::find_if(turn + 1, turns.end(), is_assistant);
      SortResults(**turn, {turn + 1, next});
      turn = next;
    }
    return turns;
  }

  // V3.2 keeps reasoning for one tool loop. V4 keeps all of it while tools are offered; otherwise
  // it keeps none from before the last user turn, which a result also is. The others keep none.
  size_t FirstWithReasoning(const Turns& turns) const {
    if (!plan_.thinking || !IsDsml(traits_.calls)) return turns.size();
    const bool v4 = format_ == ChatFormat::kV4;
    if (v4 && !plan_.tools.empty()) return 0;
    const auto last_user = std::find_if(turns.rbegin(), turns.rend(), [&](const Message* turn) {
      return turn->role == Role::kUser || (v4 && turn->role == Role::kTool);
    });
    return turns.rend() - last_user;
  }

  void WriteUser(std::string_view text) {
    // V3.2 follows every user message and every set of results with a cue, answered or not.
    if (format_ == ChatFormat::kV32 && AfterUserOrResult()) OpenAssistant(false);
    OpenUser();
    out_.Text(text);
  }

  // In V4, neighbouring user messages and results share one turn.
  void OpenUser() {
    out_.Markup(format_ == ChatFormat::kV4 && AfterUserOrResult() ? "\n\n" : marker::kUser);
  }

  void WriteResult(std::string_view text) {
    const bool first = previous_ != Role::kTool;
    if (format_ == ChatFormat::kV4) {
      OpenUser();
      out_.Markup("<tool_result>").Text(text).Markup("</tool_result>");
    } else if (format_ == ChatFormat::kV32) {
      if (first) out_.Markup("\n\n<function_results>");
      out_.Markup("\n<result>").Text(text).Markup("</result>");
    } else {
      if (traits_.calls == CallSyntax::kFencedJson) {
        out_.Markup(first ? marker::kOutputsBegin : "\n");
      }
      out_.Markup(marker::kOutputBegin).Text(text).Markup(marker::kOutputEnd);
    }
  }

  void CloseResults() {
    if (previous_ != Role::kTool) return;
    if (format_ == ChatFormat::kV32) out_.Markup("\n</function_results>\n\n");
    if (traits_.calls == CallSyntax::kFencedJson) out_.Markup(marker::kOutputsEnd);
  }

  // Returns whether it left <think> open. Before V4 the model goes on straight after its results,
  // and before V3.2 it does so with no think tag either.
  bool OpenAssistant(bool think) {
    if (!task_.empty()) {
      WriteTask();
      return false;
    }
    const bool after_results = previous_ == Role::kTool;
    if (after_results && !IsDsml(traits_.calls)) return false;
    if (!after_results || format_ == ChatFormat::kV4) out_.Markup(marker::kAssistant);
    if (traits_.thinking == ThinkingSupport::kSwitch) {
      out_.Markup(think ? marker::kThinkBegin : marker::kThinkEnd);
    } else if (think) {
      out_.Markup(marker::kThinkBegin).Markup("\n");
    }
    return think;
  }

  // A task's token takes the place of the cue, except that "action" follows it.
  void WriteTask() {
    if (task_ == "action") {
      out_.Markup(marker::kAssistant)
          .Markup(plan_.thinking ? marker::kThinkBegin : marker::kThinkEnd);
    }
    out_.Markup(fmt::format("<｜{}｜>", task_));
  }

  // Clients of R1 and V3.1 often send the reasoning back inside the content.
  std::string_view WithoutInlineReasoning(std::string_view content) const {
    if (traits_.thinking == ThinkingSupport::kNever || IsDsml(traits_.calls)) return content;
    const size_t end = format_ == ChatFormat::kV31 ? content.find(marker::kThinkEnd)
                                                   : content.rfind(marker::kThinkEnd);
    return end == std::string_view::npos ? content : content.substr(end + marker::kThinkEnd.size());
  }

  void WriteAssistant(const Message& message, bool with_reasoning) {
    // From V3.1 on the cue belongs to the turn before, so an unprompted message has none.
    const bool prompted = (previous_ && previous_ != Role::kAssistant) || !task_.empty();
    if ((prompted || traits_.thinking != ThinkingSupport::kSwitch) &&
        OpenAssistant(with_reasoning)) {
      out_.Text(message.reasoning).Markup(marker::kThinkEnd);
    }
    out_.Text(WithoutInlineReasoning(message.content));
    WriteCalls(traits_.calls, message.tool_calls, out_);
    out_.Markup(marker::kEos);
  }

  ReplyStart WriteCue() {
    const Message nothing;
    const Message& begun = plan_.continued != nullptr ? *plan_.continued : nothing;
    const bool r1 = traits_.thinking == ThinkingSupport::kAlways;
    // R1-0528 opens <think> itself, and both R1s take an answer that has no reasoning before it.
    const bool think = r1 && begun.reasoning.empty()
                           ? format_ == ChatFormat::kR1 && begun.content.empty()
                           : plan_.thinking;
    if (OpenAssistant(think)) {
      out_.Text(begun.reasoning);
      if (begun.content.empty()) return ReplyStart::kReasoning;
      out_.Markup(marker::kThinkEnd).Markup(r1 ? "\n\n" : "");
    }
    out_.Text(begun.content);
    if (!begun.content.empty()) return ReplyStart::kVerbatim;
    return plan_.thinking && task_.empty() ? ReplyStart::kUndecided : ReplyStart::kAnswer;
  }

  const PromptPlan& plan_;
  ChatFormat format_;
  const ChatFormatTraits& traits_;
  PromptText& out_;
  std::optional<Role> previous_;
  std::string_view task_;  // Of the previous turn.
  bool tools_written_ = false;
};

}  // namespace

ReplyStart WriteMarkedTurns(const PromptPlan& plan, PromptText& out) {
  return TurnWriter(plan, out).Write();
}

}  // namespace hadal
