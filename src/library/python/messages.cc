#include "library/python/messages.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "engine/validate.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

// A row of token, log-probability, rank and text. The rank is known only among the likeliest.
Json ScoreRow(TokenLogprob entry, Json rank, const ServedModel& model) {
  const Json text =
      model.has_tokenizer() ? Json(model.tokenizer().Decode({&entry.token, 1})) : Json();
  return Json::array({entry.token, entry.logprob, std::move(rank), text});
}

// For each token, its own row and then those of the likeliest.
Json ScoreRows(std::span<const int32_t> tokens, std::span<const TokenScore> scores,
               const ServedModel& model) {
  Json positions = Json::array();
  for (size_t i = 0; i < scores.size(); ++i) {
    Json rows = Json::array();
    rows.push_back(ScoreRow({tokens[i], scores[i].logprob}, nullptr, model));
    for (size_t rank = 1; const TokenLogprob& other : scores[i].top) {
      rows.push_back(ScoreRow(other, rank++, model));
    }
    positions.push_back(std::move(rows));
  }
  return positions;
}

const char* FinishName(StopReason reason) {
  if (reason == StopReason::kRepetition) return "repetition";
  if (reason == StopReason::kAborted) return "abort";
  return reason == StopReason::kLength ? "length" : "stop";
}

Json OutputJson(const Choice& choice, const ServedModel& model) {
  Json calls = Json::array();
  for (const Part& part : choice.parts) {
    if (part.kind != PartKind::kCall) continue;
    calls.push_back({{"id", part.call_id}, {"name", part.name}, {"arguments", part.text}});
  }
  return {{"text", choice.Text(PartKind::kContent)},
          {"reasoning", choice.Text(PartKind::kReasoning)},
          {"tool_calls", std::move(calls)},
          {"token_ids", choice.tokens},
          {"scores", ScoreRows(choice.tokens, choice.scores, model)},
          {"finish_reason", FinishName(*choice.stop)},
          {"matched_stop", choice.matched_stop}};
}

}  // namespace

GenerationRequest ReadPythonRequest(std::string_view text, const ServedModel& model) {
  const Json json = ParseClientJson(text, "the request");
  const Field body(json);
  GenerationRequest request =
      (body["messages"] ? ReadChatCompletion : ReadCompletion)(body, model).request;
  if (request.prompts.size() != 1) body["prompt"].Expected("a string or a list of token ids");
  request.overflow = Overflow::kClamp;
  request.settings.logprobs = body["scores"]["logprobs"].Int(0, kMaxTopLogprobs);
  request.settings.prompt_logprobs = body["scores"]["prompt_logprobs"].Int(0, kMaxTopLogprobs);
  return request;
}

std::string WritePythonResult(const PromptBatch::Result& result, const ServedModel& model) {
  const Choice& first = result.choices.front();
  Json outputs = Json::array();
  for (const Choice& choice : result.choices) outputs.push_back(OutputJson(choice, model));
  return Dump({{"prompt_token_ids", result.prompt},
               {"prompt_text",
                model.has_tokenizer() ? Json(model.tokenizer().Decode(result.prompt)) : Json()},
               {"prompt_scores",
                ScoreRows(std::span(result.prompt).subspan(1), first.prompt_scores, model)},
               {"cached_tokens", first.usage.cached_tokens},
               {"outputs", std::move(outputs)}});
}

}  // namespace hadal
