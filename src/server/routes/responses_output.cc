#include "server/routes/responses_output.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/routes/content_fields.h"
#include "server/routes/openai.h"

namespace hadal {
namespace {

// What a call's item holds in its tool's member.
Json CallValue(const ClientTool& tool, const std::string& arguments) {
  if (tool.call_type == "function_call") return arguments;
  Json parsed = ParseCallArguments(arguments);
  if (tool.member != "input") return parsed;
  return Field(parsed)["input"].IsString() ? parsed["input"] : Json(arguments);
}

Json SummaryJson(const std::string& text) { return {{"type", "summary_text"}, {"text", text}}; }

Json ResponseUsageJson(const Usage& usage) {
  return {
      {"input_tokens", usage.prompt_tokens},
      {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
      {"output_tokens", usage.completion_tokens},
      {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
      {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

bool WantsSummary(const Field& reasoning) {
  const Field summary = reasoning["summary"].Or(reasoning["generate_summary"]);
  return !summary.IsBlank() && summary.Keyword() != "none";
}

class ResponseWriter : public BlockWriter {
 public:
  ResponseWriter(const Field& body, const ServedModel& model, ClientTools tools, ResponseSink store)
      : model_(model),
        tools_(std::move(tools)),
        store_(std::move(store)),
        with_summary_(WantsSummary(body["reasoning"])),
        response_({{"id", "resp_" + key_},
                   {"object", "response"},
                   {"created_at", std::time(nullptr)},
                   {"model", model.name()},
                   {"status", "in_progress"},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"output", Json::array()},
                   {"usage", nullptr},
                   {"store", store_ != nullptr},
                   {"tools", Json::array()},
                   {"tool_choice", "auto"},
                   {"parallel_tool_calls", true}}) {
    for (const char* key : {"tools", "tool_choice", "parallel_tool_calls", "instructions",
                            "max_output_tokens", "temperature", "top_p", "reasoning", "metadata",
                            "previous_response_id", "text", "truncation"}) {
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
    response_["usage"] = ResponseUsageJson(choice.usage);
    if (store_) store_(response_);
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
    response_["error"] = {{"code", error.status == 400 ? "invalid_prompt" : "server_error"},
                          {"message", error.message}};
    return Event("failed", {{"response", response_}});
  }

  std::string IdOf(const Choice& /*choice*/) const override { return "resp_" + key_; }

 private:
  enum class Stage { kAdded, kDone };

  std::string OpenBlock(const Choice& choice, int index) override {
    const Part& part = choice.parts[index];
    num_scored_ = part.first_token;
    std::string events = ItemEvent(choice, index, Stage::kAdded);
    if (part.kind == PartKind::kCall) return events;
    events += PartEvent("content_part.added", part, index,
                        {{"part", TextJson(choice, part, Stage::kAdded)}});
    return events + SummaryEvent("part.added", part, index, {{"part", SummaryJson("")}});
  }

  // Only a function's arguments are streamed. The others are known once their JSON is complete.
  std::string ExtendBlock(const Choice& choice, int index, const std::string& text) override {
    const Part& part = choice.parts[index];
    Json members = {{"delta", text}};
    if (part.kind == PartKind::kCall) {
      if (ToolOf(part).call_type != "function_call") return "";
      return PartEvent("function_call_arguments.delta", part, index, members);
    }
    if (part.kind == PartKind::kContent) {
      members["logprobs"] = Logprobs(choice, std::exchange(num_scored_, part.end_token), part);
      return PartEvent("output_text.delta", part, index, members);
    }
    const std::string event = PartEvent("reasoning_text.delta", part, index, members);
    return event + SummaryEvent("text.delta", part, index, members);
  }

  std::string CloseBlock(const Choice& choice, int index) override {
    const Part& part = choice.parts[index];
    std::string events =
        part.kind == PartKind::kCall ? CloseCall(part, index) : CloseText(choice, part, index);
    return events.append(ItemEvent(choice, index, Stage::kDone));
  }

  std::string CloseCall(const Part& part, int index) {
    const ClientTool tool = ToolOf(part);
    if (tool.call_type == "function_call") {
      return PartEvent("function_call_arguments.done", part, index,
                       {{"arguments", part.text}, {"name", tool.name}});
    }
    if (tool.call_type != "custom_tool_call") return "";
    const Json input = CallValue(tool, part.text);
    std::string events = PartEvent("custom_tool_call_input.delta", part, index, {{"delta", input}});
    return events.append(PartEvent("custom_tool_call_input.done", part, index, {{"input", input}}));
  }

  std::string CloseText(const Choice& choice, const Part& part, int index) {
    const bool answer = part.kind == PartKind::kContent;
    Json members = {{"text", part.text}};
    if (answer) members["logprobs"] = Logprobs(choice, part.first_token, part);
    std::string events =
        PartEvent(answer ? "output_text.done" : "reasoning_text.done", part, index, members);
    events += PartEvent("content_part.done", part, index,
                        {{"part", TextJson(choice, part, Stage::kDone)}});
    events += SummaryEvent("text.done", part, index, members);
    return events + SummaryEvent("part.done", part, index, {{"part", SummaryJson(part.text)}});
  }

  ClientTool ToolOf(const Part& part) const {
    const auto found = tools_.find(part.name);
    return found == tools_.end() ? ClientTool{.name = part.name} : found->second;
  }

  Json Logprobs(const Choice& choice, size_t first_token, const Part& part) const {
    if (choice.scores.empty()) return Json::array();
    return LogprobEntries(TokenSpeller(model_), choice, first_token, part.end_token);
  }

  Json TextJson(const Choice& choice, const Part& part, Stage stage) const {
    const bool done = stage == Stage::kDone;
    const std::string text = done ? part.text : "";
    if (part.kind == PartKind::kReasoning) return {{"type", "reasoning_text"}, {"text", text}};
    return {{"type", "output_text"},
            {"text", text},
            {"annotations", Json::array()},
            {"logprobs", Logprobs(choice, done ? part.first_token : part.end_token, part)}};
  }

  std::string ItemId(const Part& part, int index) const {
    const char* kind = part.kind == PartKind::kReasoning ? "rs"
                       : part.kind == PartKind::kContent ? "msg"
                                                         : "fc";
    return fmt::format("{}_{}_{}", kind, key_, index);
  }

  Json Item(const Choice& choice, int index, Stage stage) const {
    const Part& part = choice.parts[index];
    const bool done = stage == Stage::kDone;
    const bool cut = choice.IsCutOff() && index + 1 == std::ssize(choice.parts);
    Json item = {{"id", ItemId(part, index)}, {"status", cut ? "incomplete" : "completed"}};
    if (!done) item["status"] = "in_progress";
    if (part.kind == PartKind::kCall) {
      const ClientTool tool = ToolOf(part);
      item.update({{"type", tool.call_type}, {"call_id", part.call_id}});
      item[tool.member] = CallValue(tool, done ? part.text : "");
      if (!tool.built_in) item["name"] = tool.name;
      if (!tool.group.empty()) item["namespace"] = tool.group;
      if (tool.call_type == "tool_search_call") item["execution"] = "client";
      return item;
    }
    item.update(part.kind == PartKind::kContent
                    ? Json{{"type", "message"}, {"role", "assistant"}}
                    : Json{{"type", "reasoning"}, {"summary", Json::array()}});
    if (done && HasSummary(part)) item["summary"].push_back(SummaryJson(part.text));
    item["content"] = done ? Json::array({TextJson(choice, part, stage)}) : Json::array();
    return item;
  }

  // Nothing shortens the reasoning, so its summary is the whole of it.
  bool HasSummary(const Part& part) const {
    return with_summary_ && part.kind == PartKind::kReasoning;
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

  std::string PartEvent(const std::string& name, const Part& part, int index, Json members) {
    members.update({{"item_id", ItemId(part, index)}, {"output_index", index}});
    if (part.kind != PartKind::kCall) {
      members[name.starts_with("reasoning_summary") ? "summary_index" : "content_index"] = 0;
    }
    return Event(name, members);
  }

  std::string SummaryEvent(const std::string& name, const Part& part, int index, Json members) {
    if (!HasSummary(part)) return "";
    return PartEvent("reasoning_summary_" + name, part, index, std::move(members));
  }

  const ServedModel& model_;
  const std::string key_ = RandomId("");
  ClientTools tools_;
  ResponseSink store_;
  bool with_summary_;
  Json response_;
  int64_t sequence_number_ = 0;
  size_t num_scored_ = 0;  // The tokens before this one have been streamed with their scores.
};

}  // namespace

std::unique_ptr<ReplyWriter> MakeResponseWriter(const Field& body, const ServedModel& model,
                                                ClientTools tools, ResponseSink store) {
  return std::make_unique<ResponseWriter>(body, model, std::move(tools), std::move(store));
}

std::string ResponseIdOfItem(std::string_view item_id) {
  const std::string_view key = item_id.substr(item_id.find('_') + 1);
  return fmt::format("resp_{}", key.substr(0, key.find('_')));
}

}  // namespace hadal
