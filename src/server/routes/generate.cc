// SGLang's POST /generate. Each event of a stream repeats the whole reply so far.
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/validate.h"
#include "server/routes/format_fields.h"
#include "server/routes/openai.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

constexpr int kSglangDefaultMaxTokens = 128;
// A stream whose events are larger leaves some out, so that it grows no faster than its reply.
constexpr size_t kStreamBytesPerToken = 32 << 10;

Json FinishReasonObject(const Choice& choice) {
  if (!choice.stop) return nullptr;
  if (choice.stop == StopReason::kLength) {
    return {{"type", "length"}, {"length", choice.tokens.size()}};
  }
  if (choice.stop == StopReason::kRepetition) return {{"type", "repetition"}};
  if (choice.stop == StopReason::kAborted) return {{"type", "abort"}};
  const bool by_string = choice.stop == StopReason::kStopString;
  return {{"type", "stop"},
          {"matched", by_string ? Json(choice.matched_stop) : Json(choice.tokens.back())}};
}

class GenerateWriter : public ReplyWriter {
 public:
  GenerateWriter(const Field& body, const ServedModel& model, bool batch)
      : batch_(batch),
        with_logprobs_(body["return_logprob"].Bool().value_or(false)),
        logprob_start_(body["logprob_start_len"].Int(-1).value_or(-1)) {
    const Field rid = body["rid"];
    for (const Field& id : rid.IsArray() ? rid.Items() : std::vector{rid}) {
      if (id) ids_.push_back(ReadRequestId(id));
    }
    if (body["return_text_in_logprobs"].Bool() == true) tokenizer_ = &model.tokenizer();
  }

  bool scores_prompt() const { return with_logprobs_ && logprob_start_ >= 0; }
  bool with_logprobs() const { return with_logprobs_; }

  Json Whole(std::span<const Choice> choices) override {
    Json replies = Json::array();
    for (const Choice& choice : choices) replies.push_back(Reply(choice));
    return batch_ ? std::move(replies) : std::move(replies.front());
  }

  // Log-probabilities are written once, and from then on only copied.
  std::string Update(const Choice& choice, const ChoiceUpdate& update) override {
    StreamedChoice& streamed = streamed_[choice.index];
    const size_t num_unsent = choice.tokens.size() - streamed.num_tokens;
    if (!choice.stop && num_unsent * kStreamBytesPerToken < streamed.event_bytes) return "";
    if (with_logprobs_ && update.first) streamed.inputs = MembersText(InputLogprobs(choice));
    if (with_logprobs_) streamed.Extend(OutputLogprobs(choice, streamed.num_tokens));
    streamed.num_tokens = choice.tokens.size();

    Json reply = Text(choice);
    if (batch_) reply["index"] = choice.index;
    std::string event = fmt::format(R"(data: {{{},"meta_info":{{{})", MembersText(reply),
                                    MembersText(Meta(choice)));
    if (with_logprobs_) event.append(",").append(streamed.inputs);
    for (const auto& [name, items] : streamed.outputs) {
      event.append(",\"").append(name).append("\":[").append(items).append("]");
    }
    event += "}}\n\n";
    streamed.event_bytes = event.size();
    if (choice.stop) streamed_.erase(choice.index);
    return event;
  }

  std::string Close(std::span<const Choice>) override { return std::string(kDoneEvent); }

  std::string IdOf(const Choice& choice) const override {
    const bool named = choice.prompt_index < std::ssize(ids_);
    return named ? ids_[choice.prompt_index] : key_ + std::to_string(choice.index);
  }

 private:
  struct StreamedChoice {
    void Extend(const Json& lists) {
      for (const auto& [name, list] : lists.items()) {
        std::string& items = outputs[name];
        if (!items.empty() && !list.empty()) items += ',';
        items += MembersText(list);
      }
    }

    size_t num_tokens = 0;  // This and the next are of its latest event.
    size_t event_bytes = 0;
    std::string inputs;
    std::map<std::string, std::string> outputs;
  };

  // An object or a list, without its brackets.
  static std::string MembersText(const Json& json) {
    const std::string text = Dump(json);
    return text.substr(1, text.size() - 2);
  }

  static Json Text(const Choice& choice) {
    return {{"text", choice.Text(PartKind::kContent)}, {"output_ids", choice.tokens}};
  }

  Json Meta(const Choice& choice) const {
    return {{"id", IdOf(choice)},
            {"finish_reason", FinishReasonObject(choice)},
            {"prompt_tokens", choice.usage.prompt_tokens},
            {"completion_tokens", choice.usage.completion_tokens},
            {"cached_tokens", choice.usage.cached_tokens}};
  }

  Json Reply(const Choice& choice) const {
    Json reply = Text(choice);
    Json& meta = reply["meta_info"] = Meta(choice);
    if (with_logprobs_) {
      meta.update(InputLogprobs(choice));
      meta.update(OutputLogprobs(choice, 0));
    }
    return reply;
  }

  // As in SGLang, the first prompt token that is listed has no score.
  Json InputLogprobs(const Choice& choice) const {
    const size_t last = choice.prompt.size() - 1;
    const size_t start = scores_prompt() ? std::min<size_t>(logprob_start_, last) : last;
    Json inputs = Json::array({Entry(nullptr, choice.prompt[start])});
    Json tops = Json::array({nullptr});
    for (size_t i = start; i < choice.prompt_scores.size(); ++i) {
      const TokenScore& score = choice.prompt_scores[i];
      inputs.push_back(Entry(FiniteLogprob(score.logprob), choice.prompt[i + 1]));
      tops.push_back(Top(score));
    }
    return {{"input_token_logprobs", std::move(inputs)}, {"input_top_logprobs", std::move(tops)}};
  }

  Json OutputLogprobs(const Choice& choice, size_t first_token) const {
    Json outputs = Json::array();
    Json tops = Json::array();
    for (size_t i = first_token; i < choice.tokens.size(); ++i) {
      outputs.push_back(Entry(FiniteLogprob(choice.scores[i].logprob), choice.tokens[i]));
      tops.push_back(Top(choice.scores[i]));
    }
    return {{"output_token_logprobs", std::move(outputs)},
            {"output_top_logprobs", std::move(tops)}};
  }

  Json Top(const TokenScore& score) const {
    Json top = Json::array();
    for (const TokenLogprob& other : score.top) {
      top.push_back(Entry(FiniteLogprob(other.logprob), other.token));
    }
    return top;
  }

  Json Entry(const Json& logprob, int32_t token) const {
    return Json::array(
        {logprob, token, tokenizer_ != nullptr ? Json(tokenizer_->Decode({&token, 1})) : Json()});
  }

  bool batch_;
  bool with_logprobs_;
  int logprob_start_;
  const Tokenizer* tokenizer_ = nullptr;  // Set if entries are to have text.
  std::vector<std::string> ids_;
  std::string key_ = RandomId("");
  std::map<int, StreamedChoice> streamed_;
};

}  // namespace

GenerationCall ReadGenerate(const Field& body, const ServedModel& model) {
  for (const char* key : {"lora_path", "input_embeds", "image_data", "audio_data", "video_data",
                          "token_ids_logprob", "return_hidden_states", "return_routed_experts"}) {
    if (!body[key].IsBlank()) body[key].Unsupported("this is not supported");
  }
  const Field sampling = body["sampling_params"];
  GenerationRequest request = ReadSampling(sampling, model);
  ReadMaxTokens(sampling["max_new_tokens"], kSglangDefaultMaxTokens, model, request);
  request.settings.priority = ReadPriority(body["priority"].Or(sampling["priority"]));
  request.settings.cache_salt += ReadCacheSalt(body);
  const Field prompt = body["input_ids"].Or(body["text"]);
  ReadRawPrompts(prompt, body["add_special_tokens"], model, request);
  ReadConstraint(sampling, {}, model, request);

  auto writer = std::make_unique<GenerateWriter>(
      body, model, IsPromptBatch(prompt) || request.samples_per_prompt > 1);
  const int num_top = body["top_logprobs_num"].Int(0, kMaxTopLogprobs).value_or(0);
  if (writer->with_logprobs()) request.settings.logprobs = num_top;
  if (writer->scores_prompt()) request.settings.prompt_logprobs = num_top;
  return {.request = std::move(request),
          .writer = std::move(writer),
          .stream = body["stream"].Bool().value_or(false)};
}

}  // namespace hadal
