#include <fmt/core.h>

#include <algorithm>
#include <iterator>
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

// No format up to V4 has a turn for a system message in mid-conversation, so it is a part of the
// user's turn, in the tags that coding agents put around their own notes there.
constexpr std::string_view kNoteBegin = "<system-reminder>\n";
constexpr std::string_view kNoteEnd = "\n</system-reminder>";
// V4.1's heading for tools that are added on the way.
constexpr std::string_view kFoundToolsHeading = "### Updated Tool Schemas\n\n";

// No format has call ids, so the model can match results to calls only by their order. Sorts the
// results among the places that they hold in `turns`; those with unknown ids go last. A system
// message among them would split their block, so it follows the last.
void GatherResults(const Message& assistant, std::span<const Message*> turns) {
  const auto last = std::find_if(turns.rbegin(), turns.rend(),
                                 [](const Message* turn) { return turn->role == Role::kTool; });
  const auto is_system = [](const Message* turn) { return turn->role == Role::kSystem; };
  Turns notes;
  std::copy_if(turns.begin(), last.base(), std::back_inserter(notes), is_system);
  std::ranges::copy(notes, std::remove_if(turns.begin(), last.base(), is_system));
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
    const auto [opening, turns] = SplitHistory();
    WriteSystem(opening);
    const size_t first_with_reasoning = FirstWithReasoning(turns);
    for (size_t i = 0; i < turns.size(); ++i) {
      const Message& turn = *turns[i];
      if (turn.role != Role::kTool) CloseResults();
      const Role role = IsSystem(turn) ? Role::kSystem : turn.role;
      if (role != Role::kTool && role != Role::kUser) WriteFoundTools();
      if (role == Role::kAssistant) {
        WriteAssistant(turn, i >= first_with_reasoning);
      } else if (role == Role::kTool) {
        WriteResult(turn);
      } else if (role == Role::kUser) {
        OpenUser(role);
        WriteContent(turn);
      } else if (role == Role::kSystem && HasSystemTurns()) {
        out_.Markup(marker::kSystem).Text(turn.content);
        if (ShowsTools(turn)) WriteLaterTools(turn.found_tools, "\n\n");
      } else if (role == Role::kSystem) {
        OpenUser(role);
        out_.Text(kNoteBegin);
        WriteContent(turn);
        out_.Text(kNoteEnd);
      } else {
        out_.Markup(marker::kLatestReminder).Text(turn.content);
      }
      if (turn.lists_tools) WriteTools(OpeningTools(opening));
      previous_ = role;
      task_ = turn.task;
    }
    CloseResults();
    WriteFoundTools();
    return WriteCue();
  }

 private:
  bool HasSystemTurns() const { return format_ == ChatFormat::kV41; }

  bool IsSystem(const Message& message) const {
    return message.role == Role::kSystem ||
           (message.role == Role::kLatestReminder && !IsV4OrLater(format_));
  }

  // The system messages that precede the conversation, and its turns.
  std::pair<Turns, Turns> SplitHistory() const {
    Turns opening;
    Turns turns;
    bool begun = false;
    for (const Message& message : plan_.history) {
      begun = begun || (message.role != Role::kSystem && message.role != Role::kLatestReminder);
      if (IsSystem(message) && !begun && (opening.empty() || !HasSystemTurns())) {
        opening.push_back(&message);
      } else if (!IsSystem(message) || !message.content.empty() || ShowsTools(message)) {
        turns.push_back(&message);
      }
    }
    const auto is_assistant = [](const Message* turn) { return turn->role == Role::kAssistant; };
    for (auto turn = std::ranges::find_if(turns, is_assistant); turn != turns.end();) {
      const auto next = std::find_if(turn + 1, turns.end(), is_assistant);
      GatherResults(**turn, {turn + 1, next});
      turn = next;
    }
    return {std::move(opening), std::move(turns)};
  }

  void WriteSystem(const Turns& opening) {
    const bool lists_tools = std::ranges::none_of(plan_.history, &Message::lists_tools);
    const std::vector<Tool> tools = lists_tools ? OpeningTools(opening) : std::vector<Tool>();
    const std::string response_format = ResponseFormatText(plan_);
    out_.Markup(marker::kBos);
    if (HasSystemTurns() &&
        (plan_.thinking || !opening.empty() || !tools.empty() || !response_format.empty())) {
      out_.Markup(marker::kSystem);
    }
    if (plan_.thinking) out_.Markup(plan_.texts.EffortText(plan_.conversation.effort));
    std::string_view separator;
    for (const Message* message : opening) {
      if (message->content.empty() && !message->found_tools.empty()) continue;
      out_.Markup(separator).Text(message->content);
      separator = "\n\n";
    }
    WriteTools(tools);
    out_.Text(response_format);
  }

  std::vector<Tool> OpeningTools(const Turns& opening) const {
    std::vector<Tool> tools;
    if (tools_written_ || !plan_.shows_tools) return tools;
    std::ranges::remove_copy_if(plan_.conversation.tools, std::back_inserter(tools),
                                &Tool::deferred);
    for (const Message* message : opening) {
      tools.insert(tools.end(), message->found_tools.begin(), message->found_tools.end());
    }
    return tools;
  }

  // The instructions for calls, around a list of tools.
  void WriteTools(std::span<const Tool> tools) {
    if (tools.empty()) return;
    tools_written_ = true;
    const std::string list = ListTools(traits_.calls, tools);
    out_.Markup("\n\n");
    for (std::string_view text = plan_.texts.tool_instructions; !text.empty();) {
      out_.Markup(Take(text, text.find(kToolsSlot)));
      if (ConsumePrefix(text, kToolsSlot)) out_.Text(list);
    }
  }

  bool ShowsTools(const Message& message) const {
    return plan_.shows_tools && !message.found_tools.empty();
  }

  void WriteContent(const Message& message) {
    out_.Text(message.content);
    if (!ShowsTools(message)) return;
    if (HasSystemTurns()) {
      std::ranges::copy(message.found_tools, std::back_inserter(found_tools_));
    } else {
      WriteLaterTools(message.found_tools, message.content.empty() ? "" : "\n\n");
    }
  }

  void WriteLaterTools(std::span<const Tool> tools, std::string_view separator) {
    if (!tools_written_) return WriteTools(tools);
    out_.Text(separator).Text(kFoundToolsHeading).Text(ListTools(traits_.calls, tools));
  }

  // The tools that a user's turn has brought follow it, in a system turn.
  void WriteFoundTools() {
    if (found_tools_.empty()) return;
    out_.Markup(marker::kSystem);
    WriteLaterTools(std::exchange(found_tools_, {}), "\n\n");
  }

  // V3.2 keeps reasoning for one tool loop. V4 keeps all of it while tools are offered; otherwise
  // it keeps none from before the last user turn, which a result also is. The others keep none.
  // Only V4.1's system turns count as the user's: a note must not change the prompt before it.
  size_t FirstWithReasoning(const Turns& turns) const {
    if (!plan_.thinking || !IsDsml(traits_.calls)) return turns.size();
    const PastReasoning wanted = plan_.conversation.past_reasoning;
    const bool v4_rule = IsV4OrLater(format_) && wanted == PastReasoning::kAsTrained;
    if (wanted == PastReasoning::kAll || (v4_rule && plan_.shows_tools)) return 0;
    const auto last_user = std::find_if(turns.rbegin(), turns.rend(), [&](const Message* turn) {
      return turn->role == Role::kUser || (v4_rule && turn->role == Role::kTool) ||
             (v4_rule && HasSystemTurns() && turn->role == Role::kSystem);
    });
    return turns.rend() - last_user;
  }

  // A note shares the turn of its neighbours. From V4 on, user messages and results do too.
  void OpenUser(Role role) {
    const bool after_result = previous_ == Role::kTool;
    const bool after_user = previous_ == Role::kUser;
    const bool after_note = previous_ == Role::kSystem && !HasSystemTurns();
    if (after_note || (after_user && role == Role::kSystem) ||
        (IsV4OrLater(format_) && (after_user || after_result))) {
      out_.Markup("\n\n");
      return;
    }
    // V3.2 follows every user message and every set of results with a cue, answered or not.
    if (format_ == ChatFormat::kV32 && (after_user || after_result)) OpenAssistant(false);
    out_.Markup(marker::kUser);
  }

  void WriteResult(const Message& result) {
    const bool first = previous_ != Role::kTool;
    std::string_view end = marker::kOutputEnd;
    if (IsV4OrLater(format_)) {
      OpenUser(Role::kTool);
      out_.Markup("<tool_result>");
      end = "</tool_result>";
    } else if (format_ == ChatFormat::kV32) {
      out_.Markup(first ? "\n\n<function_results>" : "").Markup("\n<result>");
      end = "</result>";
    } else {
      if (traits_.calls == CallSyntax::kFencedJson) {
        out_.Markup(first ? marker::kOutputsBegin : "\n");
      }
      out_.Markup(marker::kOutputBegin);
    }
    WriteContent(result);
    out_.Markup(end);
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
    if (!after_results || IsV4OrLater(format_)) out_.Markup(marker::kAssistant);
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
    // From V3.1 to V4 the cue belongs to the turn before, so an unprompted message has none, unless
    // it has reasoning to open.
    const bool prompted = (previous_ && previous_ != Role::kAssistant) || !task_.empty() ||
                          (with_reasoning && !message.reasoning.empty()) ||
                          format_ == ChatFormat::kV41;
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
  std::vector<Tool> found_tools_;  // That are yet to be listed.
};

}  // namespace

ReplyStart WriteMarkedTurns(const PromptPlan& plan, PromptText& out) {
  return TurnWriter(plan, out).Write();
}

}  // namespace hadal
