#include "server/routes/request_fields.h"

#include <algorithm>
#include <cctype>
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

SamplingParams ReadSamplingParams(const Field& fields, const SamplingParams& defaults) {
  const auto read = [&](std::string_view name, double min, double max, float fallback) -> float {
    return fields[name].Number(min, max).value_or(fallback);
  };
  return {.temperature = read("temperature", 0, 100, defaults.temperature),
          .top_k = std::max(fields["top_k"].Int(-1).value_or(defaults.top_k), 0),
          .top_p = read("top_p", 0, 1, defaults.top_p),
          .min_p = read("min_p", 0, 1, defaults.min_p),
          .repetition_penalty = read("repetition_penalty", 0, 100, defaults.repetition_penalty),
          .presence_penalty = read("presence_penalty", -2, 2, defaults.presence_penalty),
          .frequency_penalty = read("frequency_penalty", -2, 2, defaults.frequency_penalty),
          .seed = fields["seed"].Or(fields["sampling_seed"]).Bits()};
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

std::string ReadPart(const Field& part) {
  if (part.IsString()) return part.String();
  if (const Field text = part["text"].Or(part["refusal"])) return text.String();
  const std::string type = part["type"].Required().Keyword();
  if (type.ends_with("text")) return "";
  // Refusing would make every later turn of the conversation fail too.
  if (type.find("image") != std::string::npos) return "[Unsupported Image]";
  if (type == "document") {
    const Field source = part["source"];
    return source["type"].Keyword() == "text" ? source["data"].String() : "[Unsupported Document]";
  }
  if (type.starts_with("tool_")) return "";  // Notes on the tool list, such as tool_reference.
  part["type"].Expected("a text or image part");
}

bool IsToolName(std::string_view name) {
  return !name.empty() && name.size() <= 128 && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  });
}

bool HasTool(const Conversation& conversation, std::string_view name) {
  return std::ranges::find(conversation.tools, name, &Tool::name) != conversation.tools.end();
}

}  // namespace

GenerationRequest ReadSampling(const Field& fields, const ServedModel& model) {
  for (const auto& [name, explanation] : kUnsupportedFields) {
    if (!fields[name].IsBlank()) fields[name].Unsupported(explanation);
  }
  GenerationRequest request;
  request.samples_per_prompt = fields["n"].Int(1, kMaxSamples).value_or(1);
  if (fields["best_of"].Int(0) > request.samples_per_prompt) {
    fields["best_of"].Unsupported("ask for n samples and choose among them");
  }
  request.settings = {
      .sampling = ReadSamplingParams(fields, model.default_sampling()),
      .logit_bias = ReadLogitBias(fields["logit_bias"]),
      .min_tokens = fields["min_tokens"].Or(fields["min_new_tokens"]).Int(0).value_or(0),
      .stop_token_ids = fields["stop_token_ids"].TokenIds(),
      .ignore_eos = fields["ignore_eos"].Bool().value_or(false)};
  request.loop_rule = ReadLoopRule(fields["repetition_detection"]);
  const Field include_stop = fields["include_stop_str_in_output"].Or(fields["no_stop_trim"]);
  const bool skip_special = fields["skip_special_tokens"].Bool().value_or(true);
  request.parser = {.stop = ReadStops(fields["stop"].Or(fields["stop_sequences"]), model),
                    .include_stop = include_stop.Bool().value_or(false),
                    .special = skip_special ? SpecialTokens::kSkip : SpecialTokens::kKeep,
                    .parallel_calls = fields["parallel_tool_calls"].Bool().value_or(true)};
  return request;
}

void ReadMaxTokens(const Field& field, int fallback, GenerationRequest& request) {
  request.settings.max_tokens = field.Int(0).value_or(fallback);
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
  ReadMaxTokens(max_tokens, DefaultMaxTokens(conversation), request);
  const Field thinking = body["thinking"];
  const Field budget = body["thinking_token_budget"];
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
  const Field effort = body["reasoning_effort"]
                           .Or(body["reasoning"]["effort"])
                           .Or(body["output_config"]["effort"])
                           .Or(kwargs["reasoning_effort"]);
  if (!effort.IsBlank()) {
    choice.enabled = effort.Keyword() != "none";
    choice.effort = ParseEffort(effort.String());
    if (*choice.enabled && !choice.effort) effort.Expected("none, low, high or max");
  }
  if (const Field flag = kwargs["thinking"].Or(kwargs["enable_thinking"])) {
    choice.enabled = flag.Bool();
  }
  const Field thinking = body["thinking"];
  if (thinking && thinking.json().is_boolean()) {
    choice.enabled = thinking.Bool();
  } else if (const Field type = thinking["type"]) {
    const std::string mode = type.Keyword();
    choice.enabled = mode == "enabled" || mode == "adaptive";
    if (!*choice.enabled && mode != "disabled") type.Expected("enabled, adaptive or disabled");
  }
  return choice;
}

std::string ReadText(const Field& content) {
  if (content.IsObject()) return ReadPart(content);
  if (!content.IsArray()) return content.String();
  std::string text;
  for (const Field& part : content.Items()) {
    const std::string piece = ReadPart(part);
    if (!text.empty() && !piece.empty()) text += "\n\n";
    text += piece;
  }
  return text;
}

Role ReadRole(const Field& role) {
  const std::string name = role.Keyword();
  if (name == "system" || name == "developer") return Role::kSystem;
  if (name == "user") return Role::kUser;
  if (name == "assistant") return Role::kAssistant;
  if (name == "tool") return Role::kTool;
  if (name == "latest_reminder") return Role::kLatestReminder;
  role.Expected("system, developer, user, assistant or tool");
}

std::string ReadArguments(const Field& arguments) {
  if (arguments.IsBlank()) return "{}";
  return arguments.IsString() ? arguments.String() : Dump(arguments.json());
}

void AddTool(const Field& field, const Json& definition, Conversation& conversation) {
  const Field name = field["name"];
  if (!IsToolName(name.String())) name.Expected("1 to 128 letters, digits, '_', '-' or '.'");
  Tool tool = {.name = definition.at("name").get<std::string>(),
               .definition = Dump(definition),
               .strict = field["strict"].Bool().value_or(false)};
  if (HasTool(conversation, tool.name)) name.Reject("another tool has this name");
  if (conversation.tools.size() == kMaxTools) name.Reject(fmt::format("over {} tools", kMaxTools));
  if (tool.definition.size() > kMaxToolBytes) {
    name.Reject(fmt::format("this tool's definition is over {} bytes", kMaxToolBytes));
  }
  conversation.tools.push_back(std::move(tool));
}

Json ToolDefinition(const std::string& name, const std::string& description, const Json* schema) {
  Json definition = {{"name", name}};
  if (!description.empty()) definition["description"] = description;
  if (schema != nullptr) definition["parameters"] = *schema;
  return definition;
}

void ReadToolChoice(const Field& choice, Conversation& conversation) {
  if (!choice) return;
  const Field mode = choice.IsObject() ? choice["type"] : choice;
  const Field name = choice.IsObject() ? choice["function"]["name"].Or(choice["name"]) : mode;
  if (choice.IsObject() && name) {
    conversation.tool_choice = ToolChoice::kNamed;
    conversation.named_tool = name.String();
    if (!HasTool(conversation, conversation.named_tool)) name.Expected("the name of a given tool");
  } else if (mode.Keyword() == "required" || mode.Keyword() == "any") {
    conversation.tool_choice = ToolChoice::kRequired;
    if (conversation.tools.empty()) choice.Reject("a call is required, but no tools are given");
  } else if (mode.Keyword() == "none") {
    conversation.tool_choice = ToolChoice::kNone;
  } else if (mode.Keyword() != "auto") {
    mode.Expected("auto, none, required or a named tool");
  }
}

}  // namespace hadal
