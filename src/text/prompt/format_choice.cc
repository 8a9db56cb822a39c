#include "text/prompt/format_choice.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/metadata.h"
#include "text/fixed_texts.h"
#include "text/markers.h"
#include "text/scan.h"

namespace hadal {
namespace {

using nlohmann::json;

// Null if the file or the field is missing.
json ReadField(const ModelMetadata& metadata, std::string_view file, const char* name) {
  return std::move(metadata.JsonIfAny(file)[name]);
}

// The field is the template itself, or a list of named ones.
std::string DefaultTemplate(json field) {
  if (field.is_string()) return field.get<std::string>();
  if (!field.is_array()) return {};
  for (json& entry : field) {
    if (entry.is_object() && entry["name"] == "default") {
      return DefaultTemplate(std::move(entry["template"]));
    }
  }
  return {};
}

std::string CheckpointTemplate(const ModelMetadata& metadata) {
  if (constexpr std::string_view kFile = "chat_template.jinja"; metadata.Has(kFile)) {
    return metadata.Text(kFile);
  }
  for (const char* file : {"tokenizer_config.json", "chat_template.json"}) {
    std::string jinja = DefaultTemplate(ReadField(metadata, file, "chat_template"));
    if (!jinja.empty()) return jinja;
  }
  return {};
}

// A system turn that is one string literal, with no variable in it.
std::string DefaultSystem(std::string_view jinja) {
  const std::string unescaped = ReplaceAll(ReplaceAll(jinja, "\r\n", "\n"), "\\n", "\n");
  const std::string opening = fmt::format("{}system\n", marker::kChatMlBegin);
  for (std::string_view rest = unescaped; !rest.empty();) {
    Take(rest, rest.find(opening));
    ConsumePrefix(rest, opening);
    const std::string_view text = Take(rest, rest.find_first_of("'\"{<"));
    if (rest.starts_with(marker::kChatMlEnd)) return std::string(text);
  }
  return {};
}

std::optional<ChatFormat> Choose(const ModelMetadata& metadata, const ChatOptions& options,
                                 std::string_view jinja) {
  if (!options.chat_format.empty()) return ParseChatFormat(options.chat_format);
  const json model_type = ReadField(metadata, "config.json", "model_type");
  if (model_type == "deepseek_v4") return ChatFormat::kV4;
  if (model_type == "deepseek_v41" || model_type == "deepseek_v41_text") return ChatFormat::kV41;
  const std::optional<ChatFormat> classified = ClassifyTemplate(jinja);
  if (!options.chat_template.empty()) {
    if (classified) return classified;
    Fail(ErrorCode::kUnsupported,
         "--chat-template: {} is not a DeepSeek or ChatML template, and Hadal does not run Jinja; "
         "name a format with --chat-format",
         options.chat_template.string());
  }
  // V3.2-Exp has the same model type, with V3.1's template and no encoder file.
  const bool v32 = model_type == "deepseek_v32" && (!classified || metadata.Has(kV32EncoderFile));
  return v32 ? ChatFormat::kV32 : classified;
}

}  // namespace

FormatChoice ChooseChatFormat(const ModelMetadata& metadata, const ChatOptions& options) {
  const bool given = !options.chat_template.empty();
  const std::string jinja =
      given ? ReadTextFile(options.chat_template) : CheckpointTemplate(metadata);
  FormatChoice choice{.format = Choose(metadata, options, jinja), .jinja = jinja};
  if (choice.format == ChatFormat::kChatMl) choice.default_system = DefaultSystem(jinja);
  if (given) {
    Log(LogLevel::kInfo, "--chat-template is not run as Jinja; using the built-in {} format",
        TraitsOf(*choice.format).name);
  }
  return choice;
}

}  // namespace hadal
