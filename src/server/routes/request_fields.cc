#include "server/routes/request_fields.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "server/routes/format_fields.h"

namespace hadal {
namespace {

// Ignoring one of these would silently give something other than what was asked for.
constexpr std::pair<std::string_view, std::string_view> kUnsupportedFields[] = {
    {"grammar", "use ebnf"},
    {"allowed_token_ids", "use logit_bias, or a regex"},
    {"bad_words", "use logit_bias to ban tokens"},
    {"stop_regex", "use stop strings"},
    {"use_beam_search", "beam search is not supported"},
    {"lora_path", "adapters are not supported"},
    {"prompt_embeds", "prompts are text or token ids"},
    {"functions", "use tools"},
    {"prompt_logprobs", "use echo with logprobs on /v1/completions"},
    {"logprob_token_ids", "use top_logprobs"},
    {"truncate_prompt_tokens", "shorten the prompt before sending it"},
    {"logits_processors", "use logit_bias, or a regex"},
    {"custom_logit_processor", "use logit_bias, or a regex"},
    {"documents", "put them in a message"},
    {"audio", "replies are text"},
    {"moderation", "there is no moderation model"},
    {"chat_template", "templates are not run; see --chat-format"},
};

std::vector<std::string> ReadStops(const Field& field, const ServedModel& model) {
  std::vector<std::string> stops;
  for (const Field& item : field.IsString() ? std::vector<Field>(1, field) : field.Items()) {
    std::string stop = item.String();
    if (stop.size() > kMaxStopBytes) item.Reject(fmt::format("over {} bytes", kMaxStopBytes));
    if (!stop.empty()) stops.push_back(std::move(stop));
  }
  if (stops.size() > kMaxStops) field.Reject(fmt::format("more than {} stop strings", kMaxStops));
  if (!stops.empty() && !model.has_tokenizer()) {
    field.Unsupported("this model has no tokenizer; use stop_token_ids");
  }
  return stops;
}

// As with OpenAI, -100 bans a token.
std::vector<TokenBias> ReadLogitBias(const Field& field) {
  std::vector<TokenBias> biases;
  for (const auto& [key, value] : field.Members()) {
    TokenBias entry = {.bias = static_cast<float>(value.Number(-100, 100).value_or(0))};
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), entry.token);
    if (error != std::errc() || end != key.data() + key.size()) {
      value.Reject("the keys must be token ids");
    }
    if (entry.bias == -100) entry.bias = -std::numeric_limits<float>::infinity();
    biases.push_back(entry);
  }
  return biases;
}

std::vector<int32_t> ReadStopTokens(const Field& field) {
  std::vector<int32_t> tokens = field.TokenIds();
  if (tokens.size() > kMaxStopTokens) field.Reject(fmt::format("over {} ids", kMaxStopTokens));
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

LoopRule ReadLoopRule(const Field& field) {
  constexpr int kMaxPatternSize = 1024;
  if (field.IsBlank()) return {};
  const int longest = *field["max_pattern_size"].Required().Int(0, kMaxPatternSize);
  if (longest == 0) return {};
  return {.min_pattern_size = std::max(field["min_pattern_size"].Int(0, longest).value_or(1), 1),
          .max_pattern_size = longest,
          .min_count = *field["min_count"].Required().Int(2)};
}

// DeepSeek's defaults.
int DefaultMaxTokens(const Conversation& conversation) {
  if (!conversation.thinking) return 8192;
  return conversation.effort == Effort::kMax ? 131072 : 65536;
}

void ReadEffort(const Field& effort, ThinkingChoice& choice) {
  if (effort.IsBlank()) return;
  const std::string name = effort.IsString() ? effort.Keyword() : Dump(effort.json());
  choice.enabled = name != "none";
  choice.effort = ParseEffort(name);
  if (*choice.enabled && !choice.effort) effort.Expected("none, low, high, max or 1 to 100");
}

// The arguments of DeepSeek's encoders and templates, under their own names.
void ReadTemplateArguments(const Field& kwargs, ThinkingChoice& choice) {
  if (const Field mode = kwargs["thinking_mode"]) {
    choice.enabled = mode.Keyword() == "thinking";
    if (!*choice.enabled && mode.Keyword() != "chat") mode.Expected("thinking or chat");
  }
  if (const Field flag = kwargs["thinking"].Or(kwargs["enable_thinking"])) {
    choice.enabled = flag.Bool();
  }
  if (const std::optional<bool> drop = kwargs["drop_thinking"].Bool()) {
    choice.past_reasoning = *drop ? PastReasoning::kAsTrained : PastReasoning::kAll;
  }
}

}  // namespace

void RefuseField(const Field& field, std::string_view advice) {
  if (!field.IsBlank()) field.Unsupported(advice);
}

int ReadPriority(const Field& priority) { return priority.Int(-Field::kMaxInt).value_or(0); }

std::string ReadCacheSalt(const Field& fields) {
  constexpr size_t kMaxSaltBytes = 1024;
  std::string joined;
  for (const char* name : {"cache_salt", "extra_key"}) {
    const std::string salt = fields[name].String();
    if (salt.size() > kMaxSaltBytes)
      fields[name].Reject(fmt::format("over {} bytes", kMaxSaltBytes));
    if (!salt.empty()) joined += fmt::format("{}:{}:{}", name, salt.size(), salt);
  }
  return joined;
}

GenerationRequest ReadSampling(const Field& fields, const ServedModel& model) {
  for (const auto& [name, advice] : kUnsupportedFields) RefuseField(fields[name], advice);
  GenerationRequest request;
  request.samples_per_prompt = fields["n"].Int(1, kMaxSamples).value_or(1);
  if (fields["best_of"].Int(0) > request.samples_per_prompt) {
    fields["best_of"].Unsupported("ask for n samples and choose among them");
  }
  request.settings = {
      .cache_salt = ReadCacheSalt(fields),
      .sampling = ReadSamplingParams(fields, model.defaults().sampling),
      .logit_bias = ReadLogitBias(fields["logit_bias"]),
      .min_tokens = fields["min_tokens"].Or(fields["min_new_tokens"]).Int(0).value_or(0),
      .stop_token_ids = ReadStopTokens(fields["stop_token_ids"]),
      .ignore_eos = fields["ignore_eos"].Bool().value_or(false),
      .priority = ReadPriority(fields["priority"])};
  request.loop_rule = ReadLoopRule(fields["repetition_detection"]);
  const Field include_stop = fields["include_stop_str_in_output"].Or(fields["no_stop_trim"]);
  const bool skip_special = fields["skip_special_tokens"].Bool().value_or(true);
  request.parser = {.stop = ReadStops(fields["stop"].Or(fields["stop_sequences"]), model),
                    .include_stop = include_stop.Bool().value_or(false),
                    .special = skip_special ? SpecialTokens::kSkip : SpecialTokens::kKeep,
                    .parallel_calls = fields["parallel_tool_calls"].Bool().value_or(true)};
  return request;
}

void ReadMaxTokens(const Field& field, int fallback, const ServedModel& model,
                   GenerationRequest& request) {
  const RequestDefaults& defaults = model.defaults();
  const int wanted = field.Int(0).value_or(defaults.max_tokens.value_or(fallback));
  request.settings.max_tokens = std::min(wanted, defaults.most_tokens.value_or(wanted));
  request.overflow = field ? Overflow::kRefuse : Overflow::kClamp;
}

bool IsPromptBatch(const Field& prompt) {
  return prompt.Front().IsString() || prompt.Front().IsArray();
}

void ReadRawPrompts(const Field& prompt, const Field& add_special_tokens, const ServedModel& model,
                    GenerationRequest& request) {
  const bool batch = IsPromptBatch(prompt.Required());
  if (batch && prompt.json().size() * request.samples_per_prompt > kMaxChoices) {
    prompt.Reject(fmt::format("prompts times n must be at most {}", kMaxChoices));
  }
  const bool add_bos = add_special_tokens.Bool().value_or(true);
  for (const Field& item : batch ? prompt.Items() : std::vector{prompt}) {
    std::vector<int32_t>& tokens = request.prompts.emplace_back().tokens;
    if (item.IsArray()) {
      tokens = item.TokenIds();
    } else if (item.IsString()) {
      const Tokenizer& tokenizer = model.tokenizer();
      tokens = add_bos ? tokenizer.EncodeWithBos(item.String()) : tokenizer.Encode(item.String());
    } else {
      item.Expected("a string or a list of token ids");
    }
  }
}

GenerationRequest ReadChatRequest(const Field& body, const Field& max_tokens,
                                  const Conversation& conversation, const ServedModel& model) {
  GenerationRequest request = ReadSampling(body, model);
  ReadMaxTokens(max_tokens, DefaultMaxTokens(conversation), model, request);
  const Field thinking = body["thinking"];
  const Field budget = body["thinking_token_budget"].Or(body["reasoning"]["max_tokens"]);
  request.thinking_budget =
      (thinking.IsObject() ? budget.Or(thinking["budget_tokens"]) : budget).Int(0);
  request.prompts.push_back(model.encoder().Encode(conversation));
  AnswerFormat format = conversation.answer_format;
  if (conversation.continue_final_message) format.written = conversation.messages.back().content;
  ReadConstraint(body, std::move(format), model, request);
  return request;
}

ThinkingChoice ReadThinking(const Field& body) {
  ThinkingChoice choice;
  const std::string model_name = body["model"].Keyword();
  if (model_name == "deepseek-chat") choice.enabled = false;
  if (model_name == "deepseek-reasoner") choice.enabled = true;

  // Each later way of asking overrides the earlier ones.
  const Field kwargs = body["chat_template_kwargs"];
  const Field reasoning = body["reasoning"];
  ReadEffort(body["reasoning_effort"]
                 .Or(reasoning["effort"])
                 .Or(body["output_config"]["effort"])
                 .Or(kwargs["reasoning_effort"]),
             choice);
  if (const Field flag = reasoning["enabled"]) choice.enabled = flag.Bool();
  const std::string context = reasoning["context"].Keyword();
  if (context == "all_turns") choice.past_reasoning = PastReasoning::kAll;
  if (context == "current_turn") choice.past_reasoning = PastReasoning::kThisTurn;
  ReadTemplateArguments(kwargs, choice);
  const Field thinking = body["thinking"];
  if (thinking && thinking.json().is_boolean()) {
    choice.enabled = thinking.Bool();
  } else if (const Field type = thinking["type"]) {
    const std::string mode = type.Keyword();
    choice.enabled = mode == "enabled" || mode == "adaptive" || mode == "between_tools";
    if (!*choice.enabled && mode != "disabled") type.Expected("enabled, adaptive or disabled");
  }
  return choice;
}

}  // namespace hadal
