#include "server/routes/openai.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

namespace hadal {
namespace {

Json FinishReasonJson(const Choice& choice) {
  if (!choice.stop) return nullptr;
  if (choice.stop == StopReason::kLength) return "length";
  if (choice.stop == StopReason::kRepetition) return "repetition";
  if (choice.stop == StopReason::kAborted) return "abort";
  return choice.stop == StopReason::kToolCalls ? "tool_calls" : "stop";
}

Json UsageJson(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
          {"prompt_cache_hit_tokens", usage.cached_tokens},
          {"prompt_cache_miss_tokens", usage.prompt_tokens - usage.cached_tokens}};
}

}  // namespace

std::string TokenSpeller::Spell(int32_t token) const {
  const std::string_view bytes = model_.has_tokenizer() ? model_.tokenizer().TokenBytes(token) : "";
  if (bytes.empty() || as_ids_) return fmt::format("token_id:{}", token);
  std::string text = model_.tokenizer().Decode({&token, 1});
  if (text == bytes) return text;
  text = "bytes:";
  for (const unsigned char byte : bytes) text += fmt::format("\\x{:02x}", byte);
  return text;
}

Json TokenSpeller::Entry(int32_t token, float logprob) const {
  const std::string_view bytes = model_.tokenizer().TokenBytes(token);
  return {{"token", Spell(token)},
          {"logprob", FiniteLogprob(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

Json LogprobEntries(const TokenSpeller& speller, const Choice& choice, size_t begin, size_t end) {
  Json entries = Json::array();
  for (size_t i = begin; i < end; ++i) {
    Json entry = speller.Entry(choice.tokens[i], choice.scores[i].logprob);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : choice.scores[i].top) {
      top.push_back(speller.Entry(other.token, other.logprob));
    }
    entries.push_back(std::move(entry));
  }
  return entries;
}

CompletionWriter::CompletionWriter(const Field& body, const ServedModel& model, Names names)
    : model_(model),
      names_(names),
      id_(body["rid"].IsBlank() ? RandomId(names.id_prefix) : ReadRequestId(body["rid"])),
      created_(std::time(nullptr)),
      include_usage_(body["stream_options"]["include_usage"].Bool().value_or(false)),
      continuous_usage_(body["stream_options"]["continuous_usage_stats"].Bool().value_or(false)),
      return_token_ids_(body["return_token_ids"].Bool().value_or(!model.has_tokenizer())),
      speller_(model, body["return_tokens_as_token_ids"].Bool().value_or(false)) {}

Json CompletionWriter::Whole(std::span<const Choice> choices) {
  Json entries = Json::array();
  for (const Choice& choice : choices) entries.push_back(Entry(choice, 0, WholeChoice(choice)));
  Json reply = Envelope(names_.whole, std::move(entries));
  reply["usage"] = UsageJson(TotalUsage(choices));
  return reply;
}

std::string CompletionWriter::Update(const Choice& choice, const ChoiceUpdate& update) {
  const bool has_news = !update.deltas.empty() || choice.stop || !choice.scores.empty() ||
                        return_token_ids_ || update.first;
  if (!has_news) return "";
  Json entry = Entry(choice, update.first_token, ChunkChoice(choice, update));
  Json chunk = Envelope(names_.chunk, Json::array({std::move(entry)}));
  if (continuous_usage_) chunk["usage"] = UsageJson(choice.usage);
  return DataEvent(chunk);
}

std::string CompletionWriter::Close(std::span<const Choice> choices) {
  if (!include_usage_) return std::string(kDoneEvent);
  Json chunk = Envelope(names_.chunk, Json::array());
  chunk["usage"] = UsageJson(TotalUsage(choices));
  return DataEvent(chunk).append(kDoneEvent);
}

Json CompletionWriter::Entry(const Choice& choice, size_t first_token, Json members) const {
  Json entry = {{"index", choice.index}};
  // Room for every member, because growing an ordered object copies its values.
  entry.get_ref<Json::object_t&>().reserve(members.size() + 3);
  for (auto& [key, value] : members.get_ref<Json::object_t&>()) entry[key] = std::move(value);
  entry["finish_reason"] = FinishReasonJson(choice);
  if (return_token_ids_) {
    entry["token_ids"] = std::vector(choice.tokens.begin() + first_token, choice.tokens.end());
  }
  return entry;
}

Json CompletionWriter::Envelope(const char* object, Json choices) const {
  return {{"id", id_},
          {"object", object},
          {"created", created_},
          {"model", model_.name()},
          {"choices", std::move(choices)}};
}

double FiniteLogprob(float logprob) {
  constexpr double kLowest = -9999;
  return std::isnan(logprob) ? kLowest : std::max<double>(logprob, kLowest);
}

}  // namespace hadal
