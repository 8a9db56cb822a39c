// Anthropic's POST /v1/messages and /v1/messages/count_tokens
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/routes/content_fields.h"
#include "server/routes/messages_input.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

// Clients drop a thinking block that has no signature. Nothing checks it when it comes back.
constexpr const char* kSignature = "aGFkYWw=";

Json BlockJson(const Part& part, const std::string& text) {
  if (part.kind == PartKind::kContent) return {{"type", "text"}, {"text", text}};
  if (part.kind == PartKind::kReasoning) {
    return {
        {"type", "thinking"}, {"thinking", text}, {"signature", text.empty() ? "" : kSignature}};
  }
  return {{"type", "tool_use"},
          {"id", part.call_id},
          {"name", part.name},
          {"input", ParseCallArguments(text)}};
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

Json MessageUsageJson(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens}}}};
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
    Json message = EmptyMessage(choice);
    for (const Part& part : choice.parts) message["content"].push_back(BlockJson(part, part.text));
    message.update(StopJson(choice));
    return message;
  }

  std::string Close(std::span<const Choice> choices) override {
    return Start(choices.front()) +
           TypedEvent({{"type", "message_delta"},
                       {"delta", StopJson(choices.front())},
                       {"usage", MessageUsageJson(choices.front().usage)}}) +
           TypedEvent({{"type", "message_stop"}});
  }

  std::string Failure(const ApiError& error) override {
    return TypedEvent(ErrorJson(error, ErrorForm::kAnthropic));
  }

  // Some clients do not count comments as activity.
  std::string Heartbeat() const override { return TypedEvent({{"type", "ping"}}); }

  std::string IdOf(const Choice& /*choice*/) const override { return id_; }

 private:
  Json EmptyMessage(const Choice& choice) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_name_},
            {"content", Json::array()},
            {"usage", MessageUsageJson(choice.usage)},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr}};
  }

  // The first event says how much of the prompt was cached, so it waits for the prompt to be read.
  std::string Start(const Choice& choice) {
    if (std::exchange(started_, true)) return "";
    return TypedEvent({{"type", "message_start"}, {"message", EmptyMessage(choice)}});
  }

  std::string OpenBlock(const Choice& choice, int index) override {
    return Start(choice) + TypedEvent({{"type", "content_block_start"},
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
  std::string id_ = RandomId("msg_");
  bool started_ = false;
};

}  // namespace

GenerationCall ReadMessage(const Field& body, const ServedModel& model) {
  GenerationRequest request =
      ReadChatRequest(body, body["max_tokens"], ReadMessagesConversation(body, model), model);
  request.samples_per_prompt = body["n"].Int(1, 1).value_or(1);
  // The field is mandatory here, so agents send a huge number to mean "no limit".
  request.overflow = Overflow::kClamp;
  // Clients look for OpenAI's words or for Anthropic's, and shorten the conversation.
  const int context = model.engine().info().context_length;
  if (const int64_t size = std::ssize(request.prompts.front().tokens); size >= context) {
    Fail(ErrorCode::kContextOverflow,
         "This model's maximum context length is {0} tokens. The prompt is too long: {1} tokens > "
         "{0} maximum",
         context, std::max<int64_t>(size, context + 1));
  }
  if (const Field choice = body["tool_choice"]; choice.IsObject()) {
    request.parser.parallel_calls = !choice["disable_parallel_tool_use"].Bool().value_or(false);
  }
  // Claude Code drops the thinking of any reply that names another model than the one it asked for,
  // and with it the cached prefix.
  const std::string name = body["model"].IsBlank() ? model.name() : body["model"].String();
  return {.request = std::move(request),
          .writer = std::make_unique<MessageWriter>(name),
          .stream = body["stream"].Bool().value_or(false)};
}

Json CountMessageTokens(const Field& body, const ServedModel& model) {
  return {{"input_tokens",
           model.encoder().Encode(ReadMessagesConversation(body, model)).tokens.size()}};
}

}  // namespace hadal
