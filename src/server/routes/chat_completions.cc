// POST /v1/chat/completions
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/validate.h"
#include "server/routes/content_fields.h"
#include "server/routes/format_fields.h"
#include "server/routes/image_reader.h"
#include "server/routes/openai.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"
#include "server/routes/tool_list.h"

namespace hadal {
namespace {

ToolCall ReadChatCall(const std::string& id, const Field& function, const Field& custom) {
  return {.id = id,
          .name = custom.Or(function)["name"].Required().String(),
          .arguments = custom ? FreeTextArguments(custom["input"].String())
                              : ReadArguments(function["arguments"])};
}

Message ReadChatAssistant(const Field& field) {
  Message message = {.role = Role::kAssistant, .reasoning = field["reasoning_content"].String()};
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].String();
  const bool has_reasoning = !message.reasoning.empty();
  const Field content = field["content"];
  for (const Field& part : content.IsArray() ? content.Items() : std::vector{content}) {
    if (!part.IsObject() || !part["type"].Keyword().ends_with("thinking")) {
      AppendParagraph(ReadText(part), message.content);
    } else if (!has_reasoning) {
      AppendParagraph(ReadText(part["thinking"].Or(part["text"])), message.reasoning);
    }
  }
  AppendParagraph(field["refusal"].String(), message.content);
  if (field["audio"]) AppendParagraph("[Unsupported Audio]", message.content);
  for (const Field& call : field["tool_calls"].Items()) {
    message.tool_calls.push_back(
        ReadChatCall(call["id"].String(), call["function"], call["custom"]));
  }
  if (const Field call = field["function_call"]; !call.IsBlank() && message.tool_calls.empty()) {
    message.tool_calls.push_back(ReadChatCall("", call, call["custom"]));
  }
  return message;
}

Tool ReadChatTool(const Field& tool) {
  const Field type = tool["type"];
  if (type.Keyword() == "custom") type.Unsupported("custom tools work on /v1/responses");
  if (type && type.Keyword() != "function") type.Expected("function");
  return ReadTool(tool["function"], tool["function"].Required().json());
}

void DeclareChatTools(const Field& fields, ToolList& tools) {
  for (const Field& tool : fields.Items()) tools.Declare(tool["function"], ReadChatTool(tool));
}

Message ReadChatMessage(const Field& field, ToolList& tools, ImageReader& images) {
  const Role role = ReadRole(field["role"]);
  if (role == Role::kAssistant) return ReadChatAssistant(field);
  if (role == Role::kTool) {
    return {.role = role,
            .content = ReadResult(field["content"], images),
            .tool_call_id = field["tool_call_id"].String()};
  }
  const std::string role_name = field["role"].Keyword();
  const bool brings_tools = role == Role::kSystem && !field["tools"].IsBlank();
  if (!brings_tools) field["content"].Required();
  Message message = {.role = role, .content = ReadText(field["content"], &images)};
  if (brings_tools && role_name == "developer") {
    // This is the user turn of DeepSeek's search agent.
    message.role = Role::kUser;
    message.lists_tools = true;
    DeclareChatTools(field["tools"], tools);
  } else if (brings_tools) {
    for (const Field& tool : field["tools"].Items()) {
      tools.Define(tool["function"], ReadChatTool(tool), message);
    }
  }
  return message;
}

Json CallJson(const Part& call, const std::string& arguments) {
  return {{"index", call.call_index},
          {"id", call.call_id},
          {"type", "function"},
          {"function", {{"name", call.name}, {"arguments", arguments}}}};
}

void AppendText(Json& slot, const std::string& text) {
  if (slot.is_null()) slot = "";
  slot.get_ref<std::string&>() += text;
}

class ChatWriter : public CompletionWriter {
 public:
  ChatWriter(const Field& body, const ServedModel& model)
      : CompletionWriter(body, model, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}) {}

 private:
  Json WholeChoice(const Choice& choice) override {
    Json message = {{"role", "assistant"}, {"content", choice.Text(PartKind::kContent)}};
    const std::string reasoning = choice.Text(PartKind::kReasoning);
    message["reasoning_content"] = reasoning.empty() ? Json() : Json(reasoning);
    for (const Part& part : choice.parts) {
      if (part.kind == PartKind::kCall) message["tool_calls"].push_back(CallJson(part, part.text));
    }
    return {{"message", std::move(message)}, {"logprobs", Logprobs(choice, 0)}};
  }

  Json ChunkChoice(const Choice& choice, const ChoiceUpdate& update) override {
    Json delta = update.first ? Json{{"role", "assistant"}, {"content", ""}} : Json::object();
    for (const PartDelta& change : update.deltas) {
      const Part& part = choice.parts[change.part];
      if (part.kind != PartKind::kCall) {
        AppendText(delta[part.kind == PartKind::kContent ? "content" : "reasoning_content"],
                   change.text);
        continue;
      }
      // Clients expect one entry for each call in a chunk.
      Json& calls = delta["tool_calls"];
      if (change.opens) calls.push_back(CallJson(part, ""));
      if (calls.empty()) calls.push_back({{"index", part.call_index}});
      AppendText(calls.back()["function"]["arguments"], change.text);
    }
    return {{"delta", std::move(delta)}, {"logprobs", Logprobs(choice, update.first_token)}};
  }

  Json Logprobs(const Choice& choice, size_t first_token) const {
    if (choice.scores.empty()) return nullptr;
    return {{"content", LogprobEntries(speller(), choice, first_token, choice.tokens.size())}};
  }
};

}  // namespace

Conversation ReadChatConversation(const Field& body, const ServedModel& model) {
  Conversation conversation;
  const std::vector<Field> messages = body["messages"].Items();
  if (messages.empty()) body["messages"].Expected("a list of at least one message");
  ToolList tools(conversation);
  ImageReader images(model, conversation);
  DeclareChatTools(body["tools"], tools);
  for (const Field& message : messages) {
    conversation.messages.push_back(ReadChatMessage(message, tools, images));
    conversation.messages.back().task = message["task"].String();
  }
  tools.ReadChoice(body["tool_choice"]);
  ReadResponseFormat(body["response_format"], conversation);
  model.ApplyThinking(ReadThinking(body), conversation);

  const Field prefix = messages.back()["prefix"].Or(body["continue_final_message"]);
  conversation.continue_final_message = prefix.Bool().value_or(false);
  if (conversation.continue_final_message) {
    if (conversation.messages.back().role != Role::kAssistant) {
      prefix.Reject("only an assistant's message can be continued");
    }
  } else if (body["add_generation_prompt"].Bool() == false) {
    body["add_generation_prompt"].Unsupported("false needs continue_final_message");
  }
  return conversation;
}

GenerationCall ReadChatCompletion(const Field& body, const ServedModel& model) {
  RefuseField(body["echo"], "use /v1/completions");
  if (body["function_call"].IsObject()) body["function_call"].Unsupported("use tool_choice");
  for (const Field& modality : body["modalities"].Items()) {
    if (modality.Keyword() != "text") modality.Unsupported("replies are text");
  }
  GenerationRequest request =
      ReadChatRequest(body, body["max_completion_tokens"].Or(body["max_tokens"]),
                      ReadChatConversation(body, model), model);
  const int num_top = body["top_logprobs"].Int(0, kMaxTopLogprobs).value_or(0);
  if (body["logprobs"].Bool().value_or(num_top > 0)) request.settings.logprobs = num_top;
  return {.request = std::move(request),
          .writer = std::make_unique<ChatWriter>(body, model),
          .stream = body["stream"].Bool().value_or(false)};
}

}  // namespace hadal
