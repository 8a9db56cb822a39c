#include "server/routes/format_fields.h"

#include <chrono>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "text/grammar/interruption.h"

namespace hadal {
namespace {

using Kind = AnswerFormat::Kind;

constexpr auto kLongestQuickPlanning = std::chrono::milliseconds(20);
constexpr std::string_view kAnyObject = R"({"type":"object"})";

// A schema comes as a value or as its text.
AnswerFormat ReadFormat(const Field& field, Kind kind) {
  AnswerFormat format = {.kind = kind};
  if (kind == Kind::kChoice) {
    for (const Field& choice : field.Items()) format.choices.push_back(choice.Required().String());
  } else if (kind == Kind::kJsonSchema && !field.IsString()) {
    format.source = Dump(field.json());
  } else {
    format.source = field.String();
  }
  return format;
}

// Clients send empty fields to mean none, but {} is a schema.
bool IsGiven(const Field& field) { return field.IsObject() || !field.IsBlank(); }

void PlanIfQuick(const Tokenizer& tokenizer, AnswerFormat format, GenerationRequest& request) {
  struct TooSlow {};
  const auto limit = ThreadTime() + kLongestQuickPlanning;
  try {
    RunInterruptibly(
        [&] {
          request.constraint = PlanConstraint(tokenizer, request.prompts.front().reply, format);
        },
        [limit](size_t) {
          if (ThreadTime() > limit) throw TooSlow();
        });
  } catch (const TooSlow&) {
    request.unplanned_format = std::move(format);
  }
}

}  // namespace

AnswerFormat ReadResponseFormat(const Field& format) {
  const std::string type = format["type"].Keyword();
  const Field details = format["json_schema"].Or(format);
  if (type == "json_schema" || (type != "text" && details["schema"])) {
    AnswerFormat result = ReadFormat(details["schema"].Required(), Kind::kJsonSchema);
    result.strict = details["strict"].Bool().value_or(true);
    return result;
  }
  if (type == "json_object") return {.kind = Kind::kJsonSchema, .source = std::string(kAnyObject)};
  if (!type.empty() && type != "text") format["type"].Expected("text, json_object or json_schema");
  return {};
}

void ReadResponseFormat(const Field& format, Conversation& conversation) {
  conversation.answer_format = ReadResponseFormat(format);
  conversation.json_object = conversation.answer_format.source == kAnyObject;
  conversation.response_schema = conversation.json_object ? "" : conversation.answer_format.source;
  // The model is told what the format is for as the schema would tell it.
  const Field details = format["json_schema"].Or(format);
  const Field schema = details["schema"];
  if (conversation.response_schema.empty() || !schema.IsObject()) return;
  if (details["description"].IsBlank() || schema["description"]) return;
  Json described = schema.json();
  described["description"] = details["description"].String();
  conversation.response_schema = Dump(described);
}

void ReadConstraint(const Field& fields, AnswerFormat format, const ServedModel& model,
                    GenerationRequest& request) {
  const auto take = [&](const Field& field, AnswerFormat given) {
    if (format.kind != Kind::kText) field.Reject("a reply can be held to only one format");
    given.written = std::move(format.written);
    format = std::move(given);
  };
  const Field structured = fields["structured_outputs"];
  const std::pair<Field, Kind> spellings[] = {{fields["json_schema"], Kind::kJsonSchema},
                                              {fields["guided_json"], Kind::kJsonSchema},
                                              {structured["json"], Kind::kJsonSchema},
                                              {fields["regex"], Kind::kRegex},
                                              {fields["guided_regex"], Kind::kRegex},
                                              {structured["regex"], Kind::kRegex},
                                              {fields["ebnf"], Kind::kEbnf},
                                              {fields["guided_grammar"], Kind::kEbnf},
                                              {structured["grammar"], Kind::kEbnf},
                                              {fields["guided_choice"], Kind::kChoice},
                                              {structured["choice"], Kind::kChoice}};
  for (const auto& [field, kind] : spellings) {
    if (IsGiven(field)) take(field, ReadFormat(field, kind));
  }
  if (const Field flag = structured["json_object"]; flag.Bool().value_or(false)) {
    take(flag, {.kind = Kind::kJsonSchema, .source = std::string(kAnyObject)});
  }
  if (const Field tag = structured["structural_tag"].Or(fields["structural_tag"]); !tag.IsBlank()) {
    tag.Unsupported("use tools, a JSON schema or a grammar");
  }
  if (format.kind == Kind::kText && !model.has_tokenizer()) return;
  PlanIfQuick(model.tokenizer(), std::move(format), request);
}

}  // namespace hadal
