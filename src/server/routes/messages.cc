// Anthropic's POST /v1/messages and /v1/messages/count_tokens
#include <nlohmann/json.hpp>
#include <utility>

#include "server/routes/format_fields.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

// Clients drop a thinking block that has no signature. Nothing checks it when it comes back.
constexpr const char* kSignature = "aGFkYWw=";

// Claude Code's billing line differs in every request, and would defeat the prefix cache.
void AddSystem(const Field& system, Conversation& conversation) {
  std::string text = ReadText(system);
  if (text.starts_with("x-anthropic-billing-header")) {
    text.erase(0, text.find_first_not_of("\r\n", text.find('\n')));
  }
  if (text.empty()) return;
  conversation.messages.push_back({.role = Role::kSystem, .content = std::move(text)});
}

void AddAssistantBlocks(const Field& content, Conversation& conversation) {
  Message message = {.role = Role::kAssistant};
  for (const Field& block : content.Items()) {
    const std::string type = block["type"].Keyword();
    if (type == "text") {
      AppendPart({.kind = PartKind::kContent, .text = block["text"].String()}, message);
    } else if (type == "thinking") {
      AppendPart({.kind = PartKind::kReasoning, .text = block["thinking"].String()}, message);
    } else if (type == "tool_use") {
      message.tool_calls.push_back({.id = block["id"].String(),
                                    .name = block["name"].Required().String(),
                                    .arguments = ReadArguments(block["input"])});
    }
  }
  conversation.messages.push_back(std::move(message));
}

// Each tool result becomes a message of its own, ahead of the user's text.
void AddUserBlocks(const Field& content, Conversation& conversation) {
  Message user = {.role = Role::kUser};
  bool has_results = false;
  for (const Field& block : content.Items()) {
    if (block.IsObject() && block["type"].Keyword() == "tool_result") {
      has_results = true;
      conversation.messages.push_back({.role = Role::kTool,
                                       .content = ReadText(block["content"]),
                                       .tool_call_id = block["tool_use_id"].String()});
    } else {
      AppendPart({.kind = PartKind::kContent, .text = ReadText(block)}, user);
    }
  }
  if (!has_results || !user.content.empty()) conversation.messages.push_back(std::move(user));
}

Conversation ReadConversation(const Field& body, const ServedModel& model) {
  Conversation conversation;
  AddSystem(body["system"], conversation);
  if (body["messages"].IsBlank()) body["messages"].Expected("a list of at least one message");
  for (const Field& message : body["messages"].Items()) {
    const Role role = ReadRole(message["role"]);
    const Field content = message["content"].Required();
    if (role == Role::kAssistant && content.IsArray()) {
      AddAssistantBlocks(content, conversation);
    } else if (role == Role::kUser && content.IsArray()) {
      AddUserBlocks(content, conversation);
    } else if (role == Role::kSystem) {
      AddSystem(content, conversation);
    } else {
      conversation.messages.push_back({.role = role, .content = ReadText(content)});
    }
  }
  if (conversation.messages.empty()) body["messages"].Reject("the messages are all empty");
  const Message& last = conversation.messages.back();
  conversation.continue_final_message =
      last.role == Role::kAssistant && last.tool_calls.empty() && !last.content.empty();

  for (const Field& tool : body["tools"].Items()) {
    // Tools with a type of their own, such as web search, run only on Anthropic's servers.
    const Field schema = tool["input_schema"];
    if (!schema && tool["type"] && tool["type"].Keyword() != "custom") continue;
    AddTool(tool,
            ToolDefinition(tool["name"].String(), tool["description"].String(),
                           schema ? &schema.json() : nullptr),
            conversation);
  }
  ReadToolChoice(body["tool_choice"], conversation);
  ReadResponseFormat(body["output_config"]["format"].Or(body["output_format"]), conversation);

  // In this protocol, a client that wants no thinking says nothing.
  ThinkingChoice thinking = ReadThinking(body);
  thinking.enabled = thinking.enabled.value_or(false);
  model.ApplyThinking(thinking, conversation);
  return conversation;
}

// The input of a call that was cut off cannot be given as an object.
Json CallInput(const std::string& arguments) {
  try {
    const Json input = ParseClientJson(arguments, "the call");
    return input.is_object() ? input : Json::object();
  } catch (const Error&) {
    return Json::object();
  }
}

Json BlockJson(const Part& part, const std::string& text) {
  if (part.kind == PartKind::kContent) return {{"type", "text"}, {"text", text}};
  if (part.kind == PartKind::kReasoning) {
    return {
        {"type", "thinking"}, {"thinking", text}, {"signature", text.empty() ? "" : kSignature}};
  }
  return {
      {"type", "tool_use"}, {"id", part.call_id}, {"name", part.name}, {"input", CallInput(text)}};
}

Json StopJson(const Choice& choice) {
  Json stop = {{"stop_reason", nullptr}, {"stop_sequence", nullptr}};
  if (choice.stop == StopReason::kEndOfTurn) stop["stop_reason"] = "end_turn";
  if (choice.stop == StopReason::kLength) stop["stop_reason"] = "max_tokens";
  if (choice.stop == StopReason::kToolCalls) stop["stop_reason"] = "tool_use";
  if (choice.stop == StopReason::kRepetition) stop["stop_reason"] = "repetition";
  if (choice.stop == StopReason::kAborted) stop["stop_reason"] = "abort";
  if (choice.stop == StopReason::kStopString) {
    stop = {{"stop_reason", "stop_sequence"}, {"stop_sequence", choice.matched_stop}};
  }
  return stop;
}

Json UsageJson(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens}};
}

std::string DeltaEvent(int index, const char* type, const char* key, const std::string& text) {
  return TypedEvent({{"type", "content_block_delta"},
                     {"index", index},
                     {"delta", {{"type", type}, {key, text}}}});
}

class MessageWriter : public BlockWriter {
 public:
  explicit MessageWriter(std::string model_name) : model_name_(std::move(model_name)) {}

  Json Whole(std::span<const Choice> choices) override {
    const Choice& choice = choices.front();
    Json content = Json::array();
    for (const Part& part : choice.parts) content.push_back(BlockJson(part, part.text));
    Json message = {{"id", RandomId("msg_")}, {"type", "message"},
                    {"role", "assistant"},    {"model", model_name_},
                    {"content", content},     {"usage", UsageJson(choice.usage)}};
    message.update(StopJson(choice));
    return message;
  }

  std::string Open(std::span<const Choice> choices) override {
    return TypedEvent({{"type", "message_start"}, {"message", Whole(choices)}});
  }

  std::string Close(std::span<const Choice> choices) override {
    return TypedEvent({{"type", "message_delta"},
                       {"delta", StopJson(choices.front())},
                       {"usage", UsageJson(choices.front().usage)}}) +
           TypedEvent({{"type", "message_stop"}});
  }

  std::string Failure(const ApiError& error) override {
    return TypedEvent(ErrorJson(error, ErrorForm::kAnthropic));
  }

  // Some clients do not count comments as activity.
  std::string Heartbeat() const override { return TypedEvent({{"type", "ping"}}); }

 private:
  std::string OpenBlock(const Choice& choice, int index) override {
    return TypedEvent({{"type", "content_block_start"},
                       {"index", index},
                       {"content_block", BlockJson(choice.parts[index], "")}});
  }

  std::string ExtendBlock(const Choice& choice, int index, const std::string& text) override {
    const PartKind kind = choice.parts[index].kind;
    if (kind == PartKind::kContent) return DeltaEvent(index, "text_delta", "text", text);
    if (kind == PartKind::kReasoning) return DeltaEvent(index, "thinking_delta", "thinking", text);
    return DeltaEvent(index, "input_json_delta", "partial_json", text);
  }

  std::string CloseBlock(const Choice& choice, int index) override {
    const std::string stop = TypedEvent({{"type", "content_block_stop"}, {"index", index}});
    const bool thinking = choice.parts[index].kind == PartKind::kReasoning;
    return (thinking ? DeltaEvent(index, "signature_delta", "signature", kSignature) : "") + stop;
  }

  std::string model_name_;
};

}  // namespace

GenerationCall ReadMessage(const Field& body, const ServedModel& model) {
  GenerationRequest request =
      ReadChatRequest(body, body["max_tokens"], ReadConversation(body, model), model);
  request.samples_per_prompt = body["n"].Int(1, 1).value_or(1);
  // The field is mandatory here, so agents send a huge number to mean "no limit".
  request.overflow = Overflow::kClamp;
  if (const Field choice = body["tool_choice"]; choice.IsObject()) {
    request.parser.parallel_calls = !choice["disable_parallel_tool_use"].Bool().value_or(false);
  }
  return {.request = std::move(request),
          .writer = std::make_unique<MessageWriter>(model.name()),
          .stream = body["stream"].Bool().value_or(false)};
}

Json CountMessageTokens(const Field& body, const ServedModel& model) {
  return {{"input_tokens", model.encoder().Encode(ReadConversation(body, model)).tokens.size()}};
}

}  // namespace hadal
