#include "server/routes/messages_input.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "server/routes/content_fields.h"
#include "server/routes/format_fields.h"
#include "server/routes/image_reader.h"
#include "server/routes/request_fields.h"
#include "server/routes/tool_list.h"

namespace hadal {
namespace {

// Tools that the client runs, but whose definitions Anthropic's servers supply.
struct PredefinedTool {
  std::string_view type_prefix;
  const char* description;
  const char* schema;
};

constexpr PredefinedTool kPredefinedTools[] = {
    {"bash_", "Runs a command in a bash shell that keeps its state between calls.",
     R"({"type": "object",
         "properties": {"command": {"type": "string"}, "restart": {"type": "boolean"}}})"},
    {"text_editor_",
     "Views a file or folder, creates a file from file_text, replaces the one occurrence of "
     "old_str by new_str, or inserts insert_text after the line insert_line.",
     R"({"type": "object", "required": ["command", "path"], "properties": {
         "command": {"enum": ["view", "create", "str_replace", "insert"]},
         "path": {"type": "string"}, "view_range": {"type": "array", "items": {"type": "integer"}},
         "file_text": {"type": "string"}, "old_str": {"type": "string"},
         "new_str": {"type": "string"}, "insert_line": {"type": "integer"},
         "insert_text": {"type": "string"}}})"},
    {"memory_",
     "Views and edits the files under /memories, which last from one conversation to the next.",
     R"({"type": "object", "required": ["command"], "properties": {
         "command": {"enum": ["view", "create", "str_replace", "insert", "delete", "rename"]},
         "path": {"type": "string"}, "view_range": {"type": "array", "items": {"type": "integer"}},
         "file_text": {"type": "string"}, "old_str": {"type": "string"},
         "new_str": {"type": "string"}, "insert_line": {"type": "integer"},
         "insert_text": {"type": "string"}, "old_path": {"type": "string"},
         "new_path": {"type": "string"}}})"}};

// Nothing for a tool that runs on Anthropic's servers, or needs a model that sees.
std::optional<Tool> ReadMessagesTool(const Field& tool) {
  const std::string type = tool["type"].Keyword();
  std::string description = tool["description"].String();
  Json schema = tool["input_schema"] ? tool["input_schema"].json() : Json();
  if (schema.is_null() && !type.empty() && type != "custom") {
    const auto* known = std::ranges::find_if(
        kPredefinedTools, [&](const auto& one) { return type.starts_with(one.type_prefix); });
    if (known == std::end(kPredefinedTools)) return std::nullopt;
    description = known->description;
    schema = ParseClientJson(known->schema, type);
  }
  if (!IsCalledDirectly(tool)) return std::nullopt;
  for (const Field& example : tool["input_examples"].Items()) {
    AppendParagraph("Example input: " + ReadArguments(example), description);
  }
  return ReadTool(tool, ToolDefinition(tool["name"].String(), description, schema));
}

std::vector<Field> BlocksOf(const Field& content) {
  return content.IsArray() ? content.Items() : std::vector{content};
}

std::string TypeOf(const Field& block) { return block.IsObject() ? block["type"].Keyword() : ""; }

// A summary stands for all that came before it.
bool IsSummary(const Field& block) {
  return TypeOf(block) == "compaction" && !block["content"].IsBlank();
}

class MessagesReader {
 public:
  MessagesReader(const ServedModel& model, Conversation& conversation)
      : messages_(conversation.messages), tools_(conversation), images_(model, conversation) {}

  // That of the last system message that gave one.
  std::optional<Effort> effort() const { return effort_; }

  void Read(const Field& body) {
    DeclareTools(body["tools"].Items());
    AddSystem(body["system"], /*cleared=*/false);
    const std::vector<Field> turns = body["messages"].Items();
    if (turns.empty()) body["messages"].Expected("a list of at least one message");
    size_t first = 0;
    size_t last_user = 0;
    for (size_t i = 0; i < turns.size(); ++i) {
      if (std::ranges::any_of(BlocksOf(turns[i]["content"]), IsSummary)) first = i;
      if (ReadRole(turns[i]["role"]) == Role::kUser) last_user = i;
    }
    for (size_t i = first; i < turns.size(); ++i) {
      const bool cleared = i < last_user && turns[i]["clear_at"].Keyword() == "next_user_message";
      AddTurn(turns[i], cleared);
    }
    if (messages_.empty()) body["messages"].Reject("the messages are all empty");
    tools_.ReadChoice(body["tool_choice"]);
  }

 private:
  // Hadal runs no search of its own, so a request that relies on one gets all its tools at once.
  void DeclareTools(const std::vector<Field>& fields) {
    const bool hosted_search = std::ranges::any_of(fields, [](const Field& tool) {
      return tool["type"].Keyword().starts_with("tool_search_tool");
    });
    for (const Field& field : fields) {
      std::optional<Tool> tool = ReadMessagesTool(field);
      if (!tool) continue;
      tool->deferred = !hosted_search && field["defer_loading"].Bool().value_or(false);
      tools_.Declare(field, std::move(*tool));
    }
  }

  void AddTurn(const Field& turn, bool cleared) {
    const Role role = ReadRole(turn["role"]);
    if (role == Role::kSystem) {
      if (turn["output_config"]) effort_ = ReadThinking(turn).effort;
      return AddSystem(turn["content"], cleared);
    }
    const Field content = turn["content"].Required();
    if (role == Role::kAssistant) return AddAssistantBlocks(content);
    // Each tool result becomes a message of its own, ahead of the user's text.
    Message message = {.role = role};
    const size_t num_before = messages_.size();
    for (const Field& block : BlocksOf(content)) {
      if (TypeOf(block).ends_with("tool_result")) {
        AddResult(block);
      } else {
        ReadBlock(block, message);
      }
    }
    if (messages_.size() == num_before || !IsEmpty(message))
      messages_.push_back(std::move(message));
  }

  // Claude Code's billing line differs in every request, and would defeat the prefix cache.
  void AddSystem(const Field& content, bool cleared) {
    Message message = {.role = Role::kSystem};
    for (const Field& block : BlocksOf(content)) {
      if (!cleared || TypeOf(block).starts_with("tool_")) ReadBlock(block, message);
    }
    std::string& text = message.content;
    if (text.starts_with("x-anthropic-billing-header")) {
      text.erase(0, text.find_first_not_of("\r\n", text.find('\n')));
    }
    if (!IsEmpty(message)) messages_.push_back(std::move(message));
  }

  // A tool that ran on Anthropic's servers left both its call and its result in this turn.
  void AddAssistantBlocks(const Field& content) {
    Message message = {.role = Role::kAssistant};
    const size_t num_before = messages_.size();
    for (const Field& block : BlocksOf(content)) {
      const std::string type = TypeOf(block);
      if (type == "thinking") {
        AppendParagraph(block["thinking"].String(), message.reasoning);
      } else if (type.ends_with("tool_use")) {
        message.tool_calls.push_back({.id = block["id"].String(),
                                      .name = block["name"].Required().String(),
                                      .arguments = ReadArguments(block["input"])});
      } else if (type.ends_with("tool_result")) {
        if (!IsEmpty(message)) messages_.push_back(std::exchange(message, {Role::kAssistant}));
        AddResult(block);
      } else if (IsSummary(block)) {
        ReadBlock(block, messages_.emplace_back());
      } else if (type != "redacted_thinking" && type != "fallback" && type != "compaction" &&
                 type != "mcp_tool_listing") {
        AppendParagraph(ReadText(block), message.content);
      }
    }
    if (messages_.size() == num_before || !IsEmpty(message))
      messages_.push_back(std::move(message));
  }

  void AddResult(const Field& block) {
    Message result = {.role = Role::kTool, .tool_call_id = block["tool_use_id"].String()};
    const Field content = block["content"];
    const Field found = content.IsObject() ? content["tool_references"].Or(content) : content;
    if (const std::vector<Field> parts = BlocksOf(found);
        std::ranges::all_of(parts, IsContentPart)) {
      for (const Field& part : parts) ReadBlock(part, result);
    } else {
      result.content = ReadAsJson(found);
    }
    const std::string status = block["status"].Keyword();
    if (block["is_error"].Bool() == true || status == "failed") result.content.insert(0, "Error: ");
    if (status == "running") result.content.insert(0, "Still running: ");
    messages_.push_back(std::move(result));
  }

  void ReadBlock(const Field& block, Message& message) {
    const std::string type = TypeOf(block);
    if (type == "tool_reference") {
      tools_.Load(ReadToolReference(block), message);
    } else if (type == "tool_removal") {
      tools_.Remove(ReadToolReference(block["tool"]), message);
    } else if (type == "tool_addition") {
      const Field definition = block["tool"]["definition"];
      if (!definition) return tools_.Load(ReadToolReference(block["tool"]), message);
      if (auto tool = ReadMessagesTool(definition)) tools_.Define(definition, *tool, message);
    } else if (type == "compaction") {
      AppendParagraph(block["content"].String(), message.content);
      for (const Field& change : block["tool_changes"].Items()) ReadBlock(change, message);
    } else {
      AppendParagraph(ReadText(block, &images_), message.content);
    }
  }

  static bool IsEmpty(const Message& message) {
    return message.content.empty() && message.reasoning.empty() && message.tool_calls.empty() &&
           message.found_tools.empty();
  }

  std::vector<Message>& messages_;
  ToolList tools_;
  ImageReader images_;
  std::optional<Effort> effort_;
};

}  // namespace

Conversation ReadMessagesConversation(const Field& body, const ServedModel& model) {
  RefuseField(body["thread"], "threads are not stored; send the whole conversation");
  RefuseField(body["resumption"]["token"], "replies are not stored; send the whole conversation");
  RefuseField(body["compaction"], "ask the model for a summary in a message");
  Conversation conversation;
  MessagesReader reader(model, conversation);
  reader.Read(body);
  const Message& last = conversation.messages.back();
  conversation.continue_final_message =
      last.role == Role::kAssistant && last.tool_calls.empty() && !last.content.empty();
  ReadResponseFormat(body["output_config"]["format"].Or(body["output_format"]), conversation);

  // In this protocol, a client that wants no thinking says nothing.
  ThinkingChoice thinking = ReadThinking(body);
  if (reader.effort()) thinking.effort = reader.effort();
  thinking.enabled = thinking.enabled.value_or(reader.effort().has_value());
  model.ApplyThinking(thinking, conversation);
  return conversation;
}

}  // namespace hadal
