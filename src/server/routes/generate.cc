// SGLang's POST /generate. Each event of a stream repeats the whole reply so far.
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/validate.h"
#include "server/routes/format_fields.h"
#include "server/routes/openai.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

constexpr int kDefaultMaxTokens = 128;  // SGLang's.

Json FinishReasonJson(const Choice& choice) {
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

  std::string Update(const Choice& choice, const ChoiceUpdate&) override {
    Json reply = Reply(choice);
    if (batch_) reply["index"] = choice.index;
    return DataEvent(reply);
  }

  std::string Close(std::span<const Choice>) override { return std::string(kDoneEvent); }

  std::string IdOf(const Choice& choice) const override {
    const bool named = choice.prompt_index < std::ssize(ids_);
    return named ? ids_[choice.prompt_index] : key_ + std::to_string(choice.index);
  }

 private:
  Json Reply(const Choice& choice) const {
    Json meta = {{"id", IdOf(choice)},
                 {"finish_reason", FinishReasonJson(choice)},
                 {"prompt_tokens", choice.usage.prompt_tokens},
                 {"completion_tokens", choice.usage.completion_tokens},
                 {"cached_tokens", choice.usage.cached_tokens}};
    if (with_logprobs_) AddLogprobs(choice, meta);
    return {{"text", choice.Text(PartKind::kContent)},
            {"output_ids", choice.tokens},
            {"meta_info", std::move(meta)}};
  }

  // As in SGLang, the first prompt token that is listed has no score.
  void AddLogprobs(const Choice& choice, Json& meta) const {
    const size_t last = choice.prompt.size() - 1;
    const size_t start = scores_prompt() ? std::min<size_t>(logprob_start_, last) : last;
    Json inputs = Json::array({Entry(nullptr, choice.prompt[start])});
    Json input_tops = Json::array({nullptr});
    for (size_t i = start; i < choice.prompt_scores.size(); ++i) {
      const TokenScore& score = choice.prompt_scores[i];
      inputs.push_back(Entry(FiniteLogprob(score.logprob), choice.prompt[i + 1]));
      input_tops.push_back(Top(score));
    }
    Json outputs = Json::array();
    Json output_tops = Json::array();
    for (size_t i = 0; i < choice.tokens.size(); ++i) {
      outputs.push_back(Entry(FiniteLogprob(choice.scores[i].logprob), choice.tokens[i]));
      output_tops.push_back(Top(choice.scores[i]));
    }
    meta["input_token_logprobs"] = std::move(inputs);
    meta["input_top_logprobs"] = std::move(input_tops);
    meta["output_token_logprobs"] = std::move(outputs);
    meta["output_top_logprobs"] = std::move(output_tops);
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
};

}  // namespace

GenerationCall ReadGenerate(const Field& body, const ServedModel& model) {
  for (const char* key : {"lora_path", "input_embeds", "image_data", "audio_data", "video_data",
                          "token_ids_logprob", "return_hidden_states", "return_routed_experts"}) {
    if (!body[key].IsBlank()) body[key].Unsupported("this is not supported");
  }
  const Field sampling = body["sampling_params"];
  GenerationRequest request = ReadSampling(sampling, model);
  ReadMaxTokens(sampling["max_new_tokens"], kDefaultMaxTokens, model, request);
  request.settings.priority = ReadPriority(body["priority"].Or(sampling["priority"]));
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
