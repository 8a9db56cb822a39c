// POST /v1/completions
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/validate.h"
#include "server/routes/format_fields.h"
#include "server/routes/openai.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

constexpr int kOpenAiDefaultMaxTokens = 16;
constexpr int kDefaultFillInTokens = 4096;

class TextWriter : public CompletionWriter {
 public:
  TextWriter(const Field& body, const ServedModel& model, const GenerationRequest& request)
      : CompletionWriter(body, model, {"cmpl-", "text_completion", "text_completion"}),
        echo_(body["echo"].Bool().value_or(false)),
        with_logprobs_(request.settings.logprobs.has_value()),
        special_(request.parser.special),
        text_offsets_(request.prompts.size() * request.samples_per_prompt) {}

 private:
  struct LogprobColumns {
    Json::array_t tokens;
    Json::array_t token_logprobs;
    Json::array_t top_logprobs;
    Json::array_t text_offset;
  };

  Json WholeChoice(const Choice& choice) override {
    return ChunkChoice(choice,
                       {.first = true, .deltas = {{.text = choice.Text(PartKind::kContent)}}});
  }

  Json ChunkChoice(const Choice& choice, const ChoiceUpdate& update) override {
    std::string text;
    if (echo_ && update.first && model().has_tokenizer()) {
      text = model().tokenizer().Decode(choice.prompt, special_);
    }
    for (const PartDelta& delta : update.deltas) text += delta.text;
    return {{"text", text}, {"logprobs", with_logprobs_ ? Logprobs(choice, update) : Json()}};
  }

  Json Logprobs(const Choice& choice, const ChoiceUpdate& update) {
    LogprobColumns columns;
    int64_t& offset = text_offsets_[choice.index];
    for (size_t i = 0; echo_ && update.first && i < choice.prompt.size(); ++i) {
      const bool scored = i > 0 && i <= choice.prompt_scores.size();
      AddRow(choice.prompt[i], scored ? &choice.prompt_scores[i - 1] : nullptr, offset, columns);
    }
    for (size_t i = update.first_token; i < choice.tokens.size(); ++i) {
      AddRow(choice.tokens[i], &choice.scores[i], offset, columns);
    }
    return {{"tokens", std::move(columns.tokens)},
            {"token_logprobs", std::move(columns.token_logprobs)},
            {"top_logprobs", std::move(columns.top_logprobs)},
            {"text_offset", std::move(columns.text_offset)}};
  }

  void AddRow(int32_t token, const TokenScore* score, int64_t& offset,
              LogprobColumns& columns) const {
    Json top;
    if (score != nullptr) {
      for (const TokenLogprob& other : score->top) {
        top.emplace(speller().Spell(other.token), FiniteLogprob(other.logprob));
      }
      top.emplace(speller().Spell(token), FiniteLogprob(score->logprob));
    }
    columns.tokens.emplace_back(speller().Spell(token));
    columns.token_logprobs.push_back(score != nullptr ? Json(FiniteLogprob(score->logprob))
                                                      : Json());
    columns.top_logprobs.push_back(std::move(top));
    columns.text_offset.emplace_back(offset);
    offset += CountCharacters(token);
  }

  // Those that begin in the token and appear in the text.
  int64_t CountCharacters(int32_t token) const {
    if (!model().has_tokenizer()) return 0;
    const Tokenizer& tokenizer = model().tokenizer();
    if (special_ == SpecialTokens::kSkip && tokenizer.IsSpecial(token)) return 0;
    return std::ranges::count_if(tokenizer.TokenBytes(token),
                                 [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
  }

  bool echo_;
  bool with_logprobs_;
  SpecialTokens special_;
  std::vector<int64_t> text_offsets_;  // For each choice.
};

}  // namespace

GenerationCall ReadCompletion(const Field& body, const ServedModel& model) {
  GenerationRequest request = ReadSampling(body, model);
  const bool echo = body["echo"].Bool().value_or(false);
  request.settings.logprobs = body["logprobs"].Int(0, kMaxTopLogprobs);
  if (echo) request.settings.prompt_logprobs = request.settings.logprobs;

  if (const Field suffix = body["suffix"]; !suffix.IsBlank()) {
    if (echo) suffix.Reject("cannot be used with echo");
    const std::string prefix = body["prompt"].Required().String();
    request.prompts = {{.tokens = EncodeFillInMiddle(model.tokenizer(), prefix, suffix.String())}};
    ReadMaxTokens(body["max_tokens"], kDefaultFillInTokens, model, request);
  } else {
    ReadRawPrompts(body["prompt"], body["add_special_tokens"], model, request);
    ReadMaxTokens(body["max_tokens"], kOpenAiDefaultMaxTokens, model, request);
  }
  ReadConstraint(body, ReadResponseFormat(body["response_format"]), model, request);
  auto writer = std::make_unique<TextWriter>(body, model, request);
  return {.request = std::move(request),
          .writer = std::move(writer),
          .stream = body["stream"].Bool().value_or(false)};
}

}  // namespace hadal
