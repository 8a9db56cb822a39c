#include "server/routes/responses_input.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/routes/content_fields.h"
#include "server/routes/format_fields.h"
#include "server/routes/request_fields.h"

namespace hadal {
namespace {

// Tools that the client runs, but whose definitions OpenAI's servers supply.
struct BuiltInTool {
  std::string_view type;
  const char* member;
  const char* description;
  const char* schema;
};

constexpr BuiltInTool kBuiltInTools[] = {
    {"tool_search", "arguments", "Finds further tools, and makes them available.",
     R"({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]})"},
    {"shell", "action", "Runs shell commands, one after another.",
     R"({"type": "object", "required": ["commands"], "properties": {
         "commands": {"type": "array", "items": {"type": "string"}},
         "timeout_ms": {"type": "integer"}}})"},
    {"local_shell", "action", "Runs a program. The command is its name and its arguments.",
     R"({"type": "object", "required": ["type", "command", "env"], "properties": {
         "type": {"const": "exec"}, "command": {"type": "array", "items": {"type": "string"}},
         "env": {"type": "object", "additionalProperties": {"type": "string"}},
         "working_directory": {"type": "string"}, "timeout_ms": {"type": "integer"}}})"},
    {"apply_patch", "operation",
     "Creates, updates or deletes a file. In the diff of a new file each line starts with \"+\". "
     "In that of an update each hunk opens with \"@@\", and its lines start with \" \", \"-\" or "
     "\"+\".",
     R"({"type": "object", "required": ["type", "path"], "properties": {
         "type": {"enum": ["create_file", "update_file", "delete_file"]},
         "path": {"type": "string"}, "diff": {"type": "string"}}})"}};

bool IsHostedSearch(const Field& tool) {
  return tool["type"].Keyword() == "tool_search" && tool["execution"].Keyword() != "client";
}

// Null for a tool that runs on OpenAI's servers, or needs a model that sees.
const BuiltInTool* FindBuiltIn(const Field& tool) {
  const auto* found = std::ranges::find(kBuiltInTools, tool["type"].Keyword(), &BuiltInTool::type);
  if (found == std::end(kBuiltInTools) || IsHostedSearch(tool)) return nullptr;
  return tool["environment"]["type"].Keyword().starts_with("container") ? nullptr : found;
}

bool HasRegexFormat(const Field& tool) { return tool["format"]["syntax"].Keyword() == "regex"; }

// A tool that takes free text is shown as a function of one string.
Json FreeTextSchema(const Field& tool) {
  Json input = {{"type", "string"}};
  if (HasRegexFormat(tool))
    input["pattern"] = "^(?:" + tool["format"]["definition"].String() + ")$";
  return {{"type", "object"},
          {"properties", {{"input", std::move(input)}}},
          {"required", Json::array({"input"})}};
}

std::string ReadOutput(const Field& item, ImageReader& images) {
  std::string text = ReadResult(item["output"], images);
  if (item["status"].Keyword() == "failed") text.insert(0, "Error: ");
  return text;
}

}  // namespace

struct ResponsesReader::GivenTool {
  Field field;
  Tool tool;
};

ResponsesReader::ResponsesReader(const Field& body, const ServedModel& model)
    : body_(body), images_(model, conversation_), thinking_(ReadThinking(body)) {
  ReadResponseFormat(body["text"]["format"], conversation_);
  if (!body["instructions"].IsBlank()) Add(Role::kSystem, body["instructions"].String());
  // Hadal runs no search of its own, so a request that relies on one gets all its tools at once.
  const std::vector<Field> fields = body["tools"].Items();
  const bool hosted_search = std::ranges::any_of(fields, IsHostedSearch);
  for (auto& [field, tool] : ReadTools(fields, "")) {
    tool.deferred = !hosted_search && field["defer_loading"].Bool().value_or(false);
    tools_.Declare(field, std::move(tool));
  }
}

std::vector<ResponsesReader::GivenTool> ResponsesReader::ReadTools(const std::vector<Field>& fields,
                                                                   const std::string& group) {
  std::vector<GivenTool> given;
  for (const Field& field : fields) {
    const std::string type = field["type"].Required().Keyword();
    if (type == "namespace") {
      std::vector<GivenTool> members =
          ReadTools(field["tools"].Items(), field["name"].Required().String());
      if (!members.empty() && !field["description"].IsBlank()) {
        Json first = ParseClientJson(members.front().tool.definition, "the tool");
        first["namespace_description"] = field["description"].String();
        members.front().tool.definition = Dump(first);
      }
      given.insert(given.end(), members.begin(), members.end());
      continue;
    }
    ClientTool client = {.name = field["name"].String(), .group = group};
    std::string description = field["description"].String();
    Json schema = field["parameters"] ? field["parameters"].json() : Json();
    if (type == "custom") {
      client.call_type = "custom_tool_call";
      client.member = "input";
      schema = FreeTextSchema(field);
      if (const Field grammar = field["format"]["definition"]; grammar && !HasRegexFormat(field)) {
        description += "\n\nThe input follows this grammar:\n" + grammar.String();
      }
    } else if (const BuiltInTool* built_in = FindBuiltIn(field)) {
      client = {
          .name = type, .call_type = type + "_call", .member = built_in->member, .built_in = true};
      if (description.empty()) description = built_in->description;
      for (const Field& skill : field["environment"]["skills"].Items()) {
        AppendParagraph("A skill, whose folder has its instructions: " + ReadAsJson(skill),
                        description);
      }
      if (schema.is_null()) schema = ParseClientJson(built_in->schema, type);
    } else if (type != "function") {
      continue;
    }
    if (!IsCalledDirectly(field)) continue;
    Tool tool =
        ReadTool(field, ToolDefinition(FlatToolName(group, client.name), description, schema));
    // Clients decode the calls of built-in tools into fixed types.
    tool.strict = tool.strict || HasRegexFormat(field) || (client.built_in && !field["parameters"]);
    client_tools_[tool.name] = std::move(client);
    given.push_back({field, std::move(tool)});
  }
  return given;
}

void ResponsesReader::DefineTools(const std::vector<Field>& fields, Message& message) {
  for (auto& [field, tool] : ReadTools(fields, "")) tools_.Define(field, std::move(tool), message);
}

void ResponsesReader::ReadItem(const Field& item) {
  const std::string type = item.IsString() ? "" : item["type"].Keyword();
  if (item.IsString()) {
    Add(Role::kUser, item.String());
  } else if (type.empty() || type == "message") {
    ReadMessageItem(item);
  } else if (type == "reasoning") {
    const Field text = item["content"].IsBlank() ? item["summary"] : item["content"];
    AppendParagraph(ReadText(text), AssistantTurn().reasoning);
  } else if (type.ends_with("_call")) {
    ReadCall(item, type);
  } else if (type.ends_with("_call_output") || type == "tool_search_output") {
    Message& result = Add(Role::kTool, ReadOutput(item, images_));
    result.tool_call_id = item["call_id"].Or(item["id"]).String();
    DefineTools(item["tools"].Items(), result);
  } else if (type == "additional_tools") {
    DefineTools(item["tools"].Items(), Add(Role::kSystem, ""));
  } else if (type == "configuration_update") {
    ReadUpdate(item);
  } else if (type == "agent_message") {
    Add(Role::kUser, fmt::format("Message from {} to {}:\n{}", item["author"].String(),
                                 item["recipient"].String(), ReadText(item["content"], &images_)));
  } else if (type.starts_with("compaction") && type != "compaction_trigger") {
    Add(Role::kUser, "[Unsupported Summary]");
  } else if (type != "compaction_trigger") {
    Add(Role::kSystem, ReadAsJson(item));
  }
}

void ResponsesReader::ReadMessageItem(const Field& item) {
  const Role role = ReadRole(item["role"]);
  const Field content = item["content"];
  if (role == Role::kAssistant) return AppendParagraph(ReadText(content), AssistantTurn().content);
  Add(role, ReadText(content.Required(), &images_));
}

void ResponsesReader::ReadCall(const Field& item, const std::string& type) {
  ToolCall call = {.id = item["call_id"].Or(item["id"]).String(),
                   .name = type.substr(0, type.rfind('_'))};
  const bool named = type == "function_call" || type == "custom_tool_call" || type == "mcp_call";
  if (named) {
    call.name = FlatToolName(item["namespace"].String(), item["name"].Required().String());
  }
  const Field arguments = item["arguments"].Or(item["action"]).Or(item["operation"]);
  call.arguments =
      type == "custom_tool_call"
          ? FreeTextArguments(item["input"].String())
          : (named || arguments.IsObject() || arguments.IsString() ? ReadArguments(arguments)
                                                                   : "{}");
  AssistantTurn().tool_calls.push_back(call);
  // A call that ran on OpenAI's servers has no id for an output, and holds its result itself.
  const bool has_output = type != "mcp_call" && (named || type == "tool_search_call");
  if (!has_output && !item["call_id"]) Add(Role::kTool, ReadAsJson(item)).tool_call_id = call.id;
}

void ResponsesReader::ReadUpdate(const Field& item) {
  if (const ThinkingChoice update = ReadThinking(item); update.enabled) {
    thinking_.enabled = update.enabled;
    thinking_.effort = update.effort;
  }
  if (const Field format = item["text"]["format"]) ReadResponseFormat(format, conversation_);
  const Field changes = item["tools"];
  if (!changes) return;
  Message& note = Add(Role::kSystem, "");
  if (changes["replace"]) tools_.RemoveAll(note);
  for (const Field& gone : changes["remove"].Items()) tools_.Remove(ReadToolReference(gone), note);
  for (const Field& entry : changes["replace"].Or(changes["add"]).Items()) {
    if (entry["definition"]) {
      DefineTools({entry["definition"]}, note);
    } else {
      tools_.Load(ReadToolReference(entry["reference"].Required()), note);
    }
  }
}

// One turn of the assistant arrives as several items.
Message& ResponsesReader::AssistantTurn() {
  std::vector<Message>& messages = conversation_.messages;
  const bool open = !messages.empty() && messages.back().role == Role::kAssistant;
  return open ? messages.back() : Add(Role::kAssistant, "");
}

Message& ResponsesReader::Add(Role role, std::string text) {
  return conversation_.messages.emplace_back(Message{.role = role, .content = std::move(text)});
}

Conversation ResponsesReader::Finish(const ServedModel& model) {
  if (conversation_.messages.empty()) body_["input"].Expected("at least one message");
  tools_.ReadChoice(body_["tool_choice"]);
  model.ApplyThinking(thinking_, conversation_);
  return std::move(conversation_);
}

}  // namespace hadal
