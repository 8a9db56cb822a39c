// OpenAI's /v1/responses: generating, counting tokens, and the responses that are stored.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/validate.h"
#include "server/routes/request_fields.h"
#include "server/routes/responses_input.h"
#include "server/routes/responses_output.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

// Stored items count like a body, so that a small request cannot cause much work.
constexpr size_t kMaxRecalledBytes = size_t{32} << 20;

// The store need not hold what the model does not read.
void DropMedia(Json& item, bool sees_images) {
  for (const char* list : {"content", "output"}) {
    if (!item.contains(list)) continue;
    Json& parts = item[list];
    for (Json& part : parts) {
      if (!part.is_object()) continue;
      for (const char* key : {"audio_url", "file_data"}) part.erase(key);
      if (!sees_images) part.erase("image_url");
    }
  }
}

// A request's conversation, with what it takes from the store.
class ResponseInput {
 public:
  ResponseInput(const Field& body, const ServedModel& model, const Caller& caller)
      : store_(model.responses()),
        owner_(caller.key_name),
        most_recalled_bytes_(caller.most_recalled_bytes),
        sees_images_(SeesImages(model)),
        reader_(body, model) {
    RefuseField(body["conversation"], "use previous_response_id");
    RefuseField(body["prompt"], "prompts are not stored; send instructions and input");
    const Field previous = body["previous_response_id"];
    if (!previous.IsBlank()) ReadEarlierTurns(previous);
    const Field input = previous.IsBlank() ? body["input"].Required() : body["input"];
    for (const Field& item : input.IsString() ? std::vector{input} : input.Items()) {
      ReadItem(item.Required());
    }
    if (!items_.empty() && items_.back().contains("type") &&
        items_.back()["type"] == "compaction_trigger") {
      input.Unsupported("compaction_trigger is not supported; ask the model for a summary");
    }
    conversation_ = reader_.Finish(model);
    if (body["truncation"].Keyword() == "auto") {
      DropOldestTurns(model, body["max_output_tokens"].Int(0).value_or(1));
    }
  }

  const Conversation& conversation() const { return conversation_; }
  const ClientTools& client_tools() const { return reader_.client_tools(); }

  ResponseSink Sink() const {
    return [&store = store_, owner = owner_, input = Dump(items_)](const Json& response) {
      store.Put(owner, {.id = response["id"],
                        .previous_id = Field(response)["previous_response_id"].String(),
                        .input = input,
                        .output = Dump(response["output"]),
                        .response = Dump(response)});
    };
  }

 private:
  void ReadEarlierTurns(const Field& id) {
    const std::vector<ResponseStore::Entry> chain = store_.FindChain(owner_, id.String());
    if (chain.empty()) {
      throw FieldError(ErrorCode::kNotFound, "previous_response_id",
                       fmt::format("Previous response with id '{:.80}' not found. It was not "
                                   "stored, or is no longer; send the whole conversation as input",
                                   id.String()));
    }
    for (const ResponseStore::Entry& turn : chain) {
      for (const std::string* text : {&turn->input, &turn->output}) {
        const Json items = Recall(id, *text);
        for (const Field& item : Field(items).Items()) reader_.ReadItem(item);
      }
    }
  }

  void ReadItem(const Field& item) {
    const bool reference =
        item.IsObject() &&
        (item["type"] ? item["type"].Keyword() == "item_reference" : item["id"] && !item["role"]);
    items_.push_back(reference ? FindItem(item["id"].Required()) : item.json());
    reader_.ReadItem(reference ? Field(items_.back()) : item);
    DropMedia(items_.back(), sees_images_);
  }

  Json FindItem(const Field& id) {
    if (const auto stored = store_.Find(owner_, ResponseIdOfItem(id.String()))) {
      for (Json& item : Recall(id, stored->output)) {
        if (item["id"] == id.json()) return std::move(item);
      }
    }
    id.Reject("no stored response has this item; send the item itself");
  }

  Json Recall(const Field& cause, const std::string& text) {
    recalled_bytes_ += text.size();
    if (recalled_bytes_ > kMaxRecalledBytes) {
      cause.Reject(fmt::format("the stored items are over {} bytes", kMaxRecalledBytes));
    }
    if (recalled_bytes_ > most_recalled_bytes_) throw RecallsMore{recalled_bytes_};
    return ParseClientJson(text, "a stored response");
  }

  // Keeps the opening system messages, and the most turns that leave room for the reply.
  void DropOldestTurns(const ServedModel& model, int reply_tokens) {
    const int64_t room = model.engine().info().context_length - int64_t{reply_tokens};
    const std::vector<Message> all = conversation_.messages;
    const auto is_system = [](const Message& message) { return message.role == Role::kSystem; };
    const auto opening_end = std::ranges::find_if_not(all, is_system);
    std::vector<std::vector<Message>::const_iterator> starts;
    for (auto turn = opening_end; turn != all.end(); ++turn) {
      if (turn == opening_end || turn->role != Role::kTool) starts.push_back(turn);
    }
    const auto overflows_from = [&](std::vector<Message>::const_iterator start) {
      conversation_.messages.assign(all.begin(), opening_end);
      conversation_.messages.insert(conversation_.messages.end(), start, all.end());
      return std::ssize(model.encoder().Encode(conversation_).tokens) > room;
    };
    if (starts.empty() || !overflows_from(starts.front())) return;
    overflows_from(*std::partition_point(starts.begin(), starts.end() - 1, overflows_from));
  }

  ResponseStore& store_;
  std::string owner_;
  size_t most_recalled_bytes_;
  bool sees_images_;
  ResponsesReader reader_;
  Json::array_t items_;  // The request's own, with references resolved.
  size_t recalled_bytes_ = 0;
  Conversation conversation_;
};

}  // namespace

GenerationCall ReadResponse(const Field& body, const ServedModel& model, const Caller& caller) {
  RefuseField(body["background"], "stream the response, or wait for it");
  RefuseField(body["multi_agent"]["enabled"], "the client must run its own agents");
  const ResponseInput input(body, model, caller);
  GenerationRequest request =
      ReadChatRequest(body, body["max_output_tokens"], input.conversation(), model);
  request.samples_per_prompt = body["n"].Int(1, 1).value_or(1);
  if (body["prompt_cache_options"]["prewarm"].Bool() == true) request.settings.max_tokens = 0;
  const int num_top = body["top_logprobs"].Int(0, kMaxTopLogprobs).value_or(0);
  const bool included = std::ranges::any_of(body["include"].Items(), [](const Field& name) {
    return name.Keyword() == "message.output_text.logprobs";
  });
  if (included || num_top > 0) request.settings.logprobs = num_top;
  const bool store = body["store"].Bool().value_or(true);
  return {.request = std::move(request),
          .writer =
              MakeResponseWriter(body, model, input.client_tools(), store ? input.Sink() : nullptr),
          .stream = body["stream"].Bool().value_or(false)};
}

Json CountResponseTokens(const Field& body, const ServedModel& model, const Caller& caller) {
  const ResponseInput input(body, model, caller);
  return {{"object", "response.input_tokens"},
          {"input_tokens", model.encoder().Encode(input.conversation()).tokens.size()}};
}

Json GetOrDeleteResponse(const ServedModel& model, const Caller& caller) {
  ResponseStore& store = model.responses();
  if (caller.method == "DELETE") {
    if (store.Erase(caller.key_name, caller.item)) {
      return {{"id", caller.item}, {"object", "response"}, {"deleted", true}};
    }
  } else if (const ResponseStore::Entry stored = store.Find(caller.key_name, caller.item)) {
    return ParseClientJson(stored->response, "the stored response");
  }
  Fail(ErrorCode::kNotFound, "no response with the id '{:.80}' is stored", caller.item);
}

}  // namespace hadal
