// POST /v1/chat/completions
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/validate.h"
#include "server/routes/format_fields.h"
#include "server/routes/openai.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

Message ReadChatMessage(const Field& field) {
  Message message = {.role = ReadRole(field["role"]), .content = ReadText(field["content"])};
  message.task = field["task"].String();
  // With tools of its own, "developer" is the user turn of DeepSeek's search agent.
  message.lists_tools = field["role"].Keyword() == "developer" && !field["tools"].IsBlank();
  if (message.lists_tools) message.role = Role::kUser;
  if (message.role == Role::kTool) message.tool_call_id = field["tool_call_id"].String();
  if (message.role != Role::kAssistant) {
    field["content"].Required();
    return message;
  }
  message.reasoning = field["reasoning_content"].String();
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].String();
  for (const Field& call : field["tool_calls"].Items()) {
    message.tool_calls.push_back({.id = call["id"].String(),
                                  .name = call["function"]["name"].Required().String(),
                                  .arguments = ReadArguments(call["function"]["arguments"])});
  }
  return message;
}

void ReadTools(const Field& tools, Conversation& conversation) {
  for (const Field& tool : tools.Items()) {
    if (tool["type"] && tool["type"].Keyword() != "function") tool["type"].Expected("function");
    const Field function = tool["function"].Required();
    AddTool(function, function.json(), conversation);
  }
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
    Json content = Json::array();
    for (size_t i = first_token; i < choice.tokens.size(); ++i) {
      Json entry = LogprobEntry(choice.tokens[i], choice.scores[i].logprob);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const TokenLogprob& other : choice.scores[i].top) {
        top.push_back(LogprobEntry(other.token, other.logprob));
      }
      content.push_back(std::move(entry));
    }
    return {{"content", std::move(content)}};
  }

  Json LogprobEntry(int32_t token, float logprob) const {
    const std::string_view bytes = model().tokenizer().TokenBytes(token);
    return {{"token", Spell(token)},
            {"logprob", FiniteLogprob(logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }
};

}  // namespace

Conversation ReadChatConversation(const Field& body, const ServedModel& model) {
  Conversation conversation;
  const std::vector<Field> messages = body["messages"].Items();
  if (messages.empty()) body["messages"].Expected("a list of at least one message");
  ReadTools(body["tools"], conversation);
  for (const Field& message : messages) {
    conversation.messages.push_back(ReadChatMessage(message));
    if (conversation.messages.back().lists_tools) ReadTools(message["tools"], conversation);
  }
  ReadToolChoice(body["tool_choice"], conversation);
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
