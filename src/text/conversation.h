// A chat request as the prompt encoder sees it, whichever protocol it came by. JSON is held as
// text, in any spacing, with its keys in the client's order.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/image.h"
#include "text/answer_format.h"

namespace hadal {

// OpenAI's "developer" is kSystem. kLatestReminder is V4's role for the date and locale; other
// formats write it as a system message.
enum class Role { kSystem, kUser, kAssistant, kTool, kLatestReminder };

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // Normally a JSON object. A call that was cut off is accepted too.
};

struct Tool {
  std::string name;
  // The whole JSON object that OpenAI calls "function": name, description, parameters and
  // whatever else the client put there.
  std::string definition;
  bool strict = false;    // Its arguments are held to its schema even if the call is not forced.
  bool deferred = false;  // Left out of the opening list. The message that finds it shows it.
  bool callable = true;   // If not, it is only shown, so that the prompt stays as it was.
};

// Stands for one of Conversation::images in the content of a message. It is the image's index
// between two of this byte, which no UTF-8 text has.
inline constexpr char kImageMarkEdge = '\xFF';
std::string ImageMark(size_t index);

struct Message {
  Role role = Role::kUser;
  std::string content;
  std::string reasoning;             // kAssistant only.
  std::vector<ToolCall> tool_calls;  // kAssistant only.
  std::string tool_call_id;          // kTool only: the call that this answers.

  // From V4 on: asks for a short label instead of a reply. "title" goes on an assistant message;
  // "action", "query", "authority", "domain" and "read_url" go on a user message.
  std::string task;
  // kUser only: the tools are listed after this text and not after the system text, as in the
  // turn that DeepSeek's search agent calls "developer".
  bool lists_tools = false;
  // Tools that become known here. Their definitions follow the text. Not for kAssistant.
  std::vector<Tool> found_tools;
};

enum class ToolChoice { kAuto, kNone, kRequired, kNamed };

// How much to reason, from 1 to 100. V4.1 is told the number, and V4 the nearest level.
struct Effort {
  static const Effort kLow, kHigh, kMax;

  int value;

  // 0 for low, 1 for high and 2 for max.
  int NearestLevel() const;
  bool operator==(const Effort&) const = default;
};

inline constexpr Effort Effort::kLow = {50};
inline constexpr Effort Effort::kHigh = {75};
inline constexpr Effort Effort::kMax = {100};

// A number or a level. Also takes "minimal", "medium", "xhigh" and "ultra", in any letter case.
// "none" is not a level: it means that thinking is off.
std::optional<Effort> ParseEffort(std::string_view name);

// Which assistant messages keep their reasoning, in the formats that can hold it.
enum class PastReasoning { kAsTrained, kAll, kThisTurn };

struct Conversation {
  std::vector<Message> messages;
  std::vector<std::shared_ptr<const Image>> images;
  int32_t image_token = 0;  // Fills their spans.

  std::vector<Tool> tools;
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string named_tool;  // With ToolChoice::kNamed.

  // Formats that cannot think, or always do, ignore this.
  bool thinking = false;
  Effort effort = Effort::kHigh;
  PastReasoning past_reasoning = PastReasoning::kAsTrained;

  // The last message is the assistant's, and the model is to go on writing it.
  bool continue_final_message = false;

  AnswerFormat answer_format;  // What the reply is held to. It does not show in the prompt.
  // These two tell the model what to write.
  std::string response_schema;  // A JSON schema, or empty.
  bool json_object = false;
};

}  // namespace hadal
