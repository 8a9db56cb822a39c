// POST /v1/responses, without stored state: the client sends the whole conversation each time.
#include <ctime>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/routes/format_fields.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

// The model sees plain functions. This is what one of them was to the client.
struct ClientTool {
  std::string name;
  std::string group;       // Its namespace, if any.
  bool free_text = false;  // A "custom" tool, shown as a function of one string.
};
using ClientTools = std::map<std::string, ClientTool>;

std::string FlatName(const std::string& group, const std::string& name) {
  return group.empty() || group.ends_with("__") ? group + name : group + "__" + name;
}

void ReadTools(const Field& tools, const std::string& group, Conversation& conversation,
               ClientTools& client_tools) {
  for (const Field& tool : tools.Items()) {
    const std::string type = tool["type"].Required().Keyword();
    if (type == "namespace") {
      ReadTools(tool["tools"], tool["name"].Required().String(), conversation, client_tools);
    }
    // The other types, such as web search, run only on OpenAI's servers.
    if (type != "function" && type != "custom") continue;
    const std::string name = FlatName(group, tool["name"].String());
    std::string description = tool["description"].String();
    Json schema = tool["parameters"] ? tool["parameters"].json() : Json();
    if (type == "custom") {
      schema = {{"type", "object"},
                {"properties", {{"input", {{"type", "string"}}}}},
                {"required", Json::array({"input"})}};
      if (const Field grammar = tool["format"]["definition"]) {
        description += "\n\nThe input follows this grammar:\n" + grammar.String();
      }
    }
    AddTool(tool, ToolDefinition(name, description, schema.is_null() ? nullptr : &schema),
            conversation);
    client_tools[name] = {tool["name"].String(), group, type == "custom"};
  }
}

// One turn of the assistant arrives as several items.
void AddToAssistantTurn(const Part& part, std::vector<Message>& messages) {
  if (messages.empty() || messages.back().role != Role::kAssistant) {
    messages.push_back({.role = Role::kAssistant});
  }
  AppendPart(part, messages.back());
}

void ReadItem(const Field& item, std::vector<Message>& messages) {
  const std::string type = item["type"].Keyword();
  if (type.empty() || type == "message") {
    const Role role = ReadRole(item["role"]);
    std::string text = ReadText(item["content"].Required());
    if (role == Role::kAssistant) {
      return AddToAssistantTurn({.kind = PartKind::kContent, .text = std::move(text)}, messages);
    }
    messages.push_back({.role = role, .content = std::move(text)});
  } else if (type == "reasoning") {
    const Field text = item["content"].IsBlank() ? item["summary"] : item["content"];
    AddToAssistantTurn({.kind = PartKind::kReasoning, .text = ReadText(text)}, messages);
  } else if (type == "function_call" || type == "custom_tool_call") {
    AddToAssistantTurn(
        {.kind = PartKind::kCall,
         .text = type == "function_call" ? ReadArguments(item["arguments"])
                                         : Dump({{"input", item["input"].String()}}),
         .name = FlatName(item["namespace"].String(), item["name"].Required().String()),
         .call_id = item["call_id"].String()},
        messages);
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back({.role = Role::kTool,
                        .content = ReadText(item["output"]),
                        .tool_call_id = item["call_id"].String()});
  } else if (type == "item_reference") {
    item.Unsupported("responses are not stored; send the item itself");
  }
}

std::vector<Message> ReadInput(const Field& body) {
  std::vector<Message> messages;
  if (!body["instructions"].IsBlank()) {
    messages.push_back({.role = Role::kSystem, .content = body["instructions"].String()});
  }
  const Field input = body["input"].Required();
  if (input.IsString()) {
    messages.push_back({.role = Role::kUser, .content = input.String()});
  } else {
    for (const Field& item : input.Items()) ReadItem(item, messages);
  }
  if (messages.empty()) input.Expected("at least one message");
  return messages;
}

std::string FreeText(const std::string& arguments) {
  try {
    const Json parsed = ParseClientJson(arguments, "the call");
    return Field(parsed)["input"].Required().String();
  } catch (const Error&) {
    return arguments;
  }
}

Json TextJson(const Part& part, const std::string& text) {
  if (part.kind == PartKind::kReasoning) return {{"type", "reasoning_text"}, {"text", text}};
  return {{"type", "output_text"}, {"text", text}, {"annotations", Json::array()}};
}

Json UsageJson(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

class ResponseWriter : public BlockWriter {
 public:
  ResponseWriter(const Field& body, const std::string& model_name, ClientTools tools)
      : tools_(std::move(tools)),
        response_({{"id", "resp_" + key_},
                   {"object", "response"},
                   {"created_at", std::time(nullptr)},
                   {"model", model_name},
                   {"status", "in_progress"},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"output", Json::array()},
                   {"usage", nullptr},
                   {"store", false},
                   {"tools", Json::array()},
                   {"tool_choice", "auto"},
                   {"parallel_tool_calls", true}}) {
    for (const char* key : {"tools", "tool_choice", "parallel_tool_calls", "instructions",
                            "max_output_tokens", "temperature", "top_p", "reasoning", "metadata"}) {
      if (body[key]) response_[key] = body[key].json();
    }
  }

  Json Whole(std::span<const Choice> choices) override {
    const Choice& choice = choices.front();
    for (int i = 0; i < std::ssize(choice.parts); ++i) {
      response_["output"].push_back(Item(choice, i, Stage::kDone));
    }
    response_["status"] = choice.IsCutOff() ? "incomplete" : "completed";
    Json& details = response_["incomplete_details"];
    if (choice.stop == StopReason::kLength) details["reason"] = "max_output_tokens";
    if (choice.stop == StopReason::kRepetition) details["reason"] = "repetition";
    if (choice.stop == StopReason::kAborted) details["reason"] = "abort";
    response_["usage"] = UsageJson(choice.usage);
    return response_;
  }

  std::string Open(std::span<const Choice>) override {
    const std::string created = Event("created", {{"response", response_}});
    return created + Event("in_progress", {{"response", response_}});
  }

  std::string Close(std::span<const Choice> choices) override {
    const Json response = Whole(choices);
    return Event(response["status"].get<std::string>(), {{"response", response}});
  }

  std::string Failure(const ApiError& error) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", "server_error"}, {"message", error.message}};
    return Event("failed", {{"response", response_}});
  }

 private:
  enum class Stage { kAdded, kDone };

  std::string OpenBlock(const Choice& choice, int index) override {
    const Part& part = choice.parts[index];
    std::string events = ItemEvent(choice, index, Stage::kAdded);
    if (part.kind == PartKind::kCall) return events;
    return events + PartEvent("content_part.added", part, index, "part", TextJson(part, ""));
  }

  // Free text is known only once its JSON wrapping is complete.
  std::string ExtendBlock(const Choice& choice, int index, const std::string& text) override {
    const Part& part = choice.parts[index];
    if (ToolOf(part).free_text) return "";
    return PartEvent(StreamName(part) + ".delta", part, index, "delta", text);
  }

  std::string CloseBlock(const Choice& choice, int index) override {
    const Part& part = choice.parts[index];
    const std::string name = StreamName(part);
    std::string events;
    if (ToolOf(part).free_text) {
      events += PartEvent(name + ".delta", part, index, "delta", FreeText(part.text));
      events += PartEvent(name + ".done", part, index, "input", FreeText(part.text));
    } else if (part.kind == PartKind::kCall) {
      events += PartEvent(name + ".done", part, index, "arguments", part.text);
    } else {
      events += PartEvent(name + ".done", part, index, "text", part.text);
      events += PartEvent("content_part.done", part, index, "part", TextJson(part, part.text));
    }
    return events + ItemEvent(choice, index, Stage::kDone);
  }

  ClientTool ToolOf(const Part& part) const {
    const auto found = tools_.find(part.name);
    return found == tools_.end() ? ClientTool{.name = part.name} : found->second;
  }

  std::string StreamName(const Part& part) const {
    if (part.kind == PartKind::kReasoning) return "reasoning_text";
    if (part.kind == PartKind::kContent) return "output_text";
    return ToolOf(part).free_text ? "custom_tool_call_input" : "function_call_arguments";
  }

  std::string ItemId(const Part& part, int index) const {
    const char* kind = part.kind == PartKind::kReasoning ? "rs"
                       : part.kind == PartKind::kContent ? "msg"
                                                         : "fc";
    return fmt::format("{}_{}{}", kind, key_, index);
  }

  Json Item(const Choice& choice, int index, Stage stage) const {
    const Part& part = choice.parts[index];
    const bool done = stage == Stage::kDone;
    const bool cut = choice.IsCutOff() && index + 1 == std::ssize(choice.parts);
    Json item = {{"id", ItemId(part, index)}, {"status", cut ? "incomplete" : "completed"}};
    if (!done) item["status"] = "in_progress";
    const std::string text = done ? part.text : "";
    if (part.kind == PartKind::kCall) {
      const ClientTool tool = ToolOf(part);
      item.update({{"call_id", part.call_id}, {"name", tool.name}});
      item.update(tool.free_text ? Json{{"type", "custom_tool_call"}, {"input", FreeText(text)}}
                                 : Json{{"type", "function_call"}, {"arguments", text}});
      if (!tool.group.empty()) item["namespace"] = tool.group;
      return item;
    }
    item.update(part.kind == PartKind::kContent
                    ? Json{{"type", "message"}, {"role", "assistant"}}
                    : Json{{"type", "reasoning"}, {"summary", Json::array()}});
    item["content"] = done ? Json::array({TextJson(part, text)}) : Json::array();
    return item;
  }

  std::string Event(const std::string& name, const Json& members) {
    Json event = {{"type", "response." + name}, {"sequence_number", sequence_number_++}};
    event.update(members);
    return TypedEvent(event);
  }

  std::string ItemEvent(const Choice& choice, int index, Stage stage) {
    return Event(stage == Stage::kDone ? "output_item.done" : "output_item.added",
                 {{"output_index", index}, {"item", Item(choice, index, stage)}});
  }

  std::string PartEvent(const std::string& name, const Part& part, int index, const char* key,
                        const Json& value) {
    Json members = {{"item_id", ItemId(part, index)}, {"output_index", index}, {key, value}};
    if (part.kind != PartKind::kCall) members["content_index"] = 0;
    if (name.starts_with("output_text")) members["logprobs"] = Json::array();
    if (name == "function_call_arguments.done") members["name"] = ToolOf(part).name;
    return Event(name, members);
  }

  const std::string key_ = RandomId("");
  ClientTools tools_;
  Json response_;
  int64_t sequence_number_ = 0;
};

}  // namespace

GenerationCall ReadResponse(const Field& body, const ServedModel& model) {
  for (const char* key : {"previous_response_id", "conversation", "background", "prompt"}) {
    if (!body[key].IsBlank()) {
      body[key].Unsupported("responses are not stored; send the whole conversation as input");
    }
  }
  Conversation conversation = {.messages = ReadInput(body)};
  ClientTools tools;
  ReadTools(body["tools"], "", conversation, tools);
  ReadToolChoice(body["tool_choice"], conversation);
  ReadResponseFormat(body["text"]["format"], conversation);
  model.ApplyThinking(ReadThinking(body), conversation);
  GenerationRequest request = ReadChatRequest(body, body["max_output_tokens"], conversation, model);
  request.samples_per_prompt = body["n"].Int(1, 1).value_or(1);
  return {.request = std::move(request),
          .writer = std::make_unique<ResponseWriter>(body, model.name(), std::move(tools)),
          .stream = body["stream"].Bool().value_or(false)};
}

}  // namespace hadal
