#include "text/fixed_texts.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "checkpoint/metadata.h"
#include "text/markers.h"
#include "text/prompt/call_writer.h"
#include "text/prompt/python_constants.h"
#include "text/scan.h"

namespace hadal {
namespace {

constexpr int64_t kMaxFileBytes = int64_t{4} << 20;
constexpr std::string_view kOwnMaxEffort =
    "Reasoning Effort: Maximum.\nWork through the whole problem before you answer. Write down each "
    "step, weigh the alternatives, and test your conclusion against the cases that could break "
    "it.\n\n";
// It opens every prompt that V4.1 was trained to think after, so it is part of the format.
constexpr std::string_view kNumberedEffort =
    "Reasoning Effort: {budget} (range 1-100, the higher the value, the more thorough the "
    "reasoning)\n\n";

std::string ReadLines(const std::filesystem::path& path) {
  return ReplaceAll(ReadTextFile(path, kMaxFileBytes), "\r\n", "\n");
}

std::string OwnToolInstructions(CallSyntax syntax) {
  PromptText example;
  const std::array<ToolCall, 1> calls = {
      {{.name = "tool_name", .arguments = R"({"text_argument": "some text", "count": 3})"}}};
  WriteCalls(syntax, calls, example);
  const std::string_view values =
      IsDsml(syntax) ? "Mark a text value with string=\"true\" and write it as it is. Mark any "
                       "other value with string=\"false\" and write it as JSON."
                     : "The arguments are one JSON object.";
  return fmt::format(
      "## Tools\n\nThese tools are available:\n{}\n\n"
      "To use one, end your reply with a block of this form, which may hold several calls:\n\n"
      "{}\n\n{} Use only the tools listed, with arguments that fit their schemas.\n",
      kToolsSlot, TrimSpace(example.Spelling()), values);
}

// Python's str.format, for the slots that DeepSeek's templates have. Nothing if there is another.
std::optional<std::string> FillSlots(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kSlots = {{
      {"{{", "{"},
      {"}}", "}"},
      {"{dsml_token}", marker::kDsml},
      {"{thinking_start_token}", marker::kThinkBegin},
      {"{thinking_end_token}", marker::kThinkEnd},
      {"{tool_schemas}", kToolsSlot},
      {"{tc_block_name}", " calls"},  // These three are V4.1's.
      {"{tool_call_tag_name}", " invoke"},
      {"{tool_parameter_tag_name}", " parameter"},
  }};
  std::string filled;
  while (true) {
    filled += Take(text, text.find_first_of("{}"));
    if (text.empty()) return filled;
    const auto* slot = std::ranges::find_if(
        kSlots, [&](const auto& candidate) { return text.starts_with(candidate.first); });
    if (slot == kSlots.end()) return std::nullopt;
    text.remove_prefix(slot->first.size());
    filled += slot->second;
  }
}

void ReadToolText(std::string_view source, const std::string& file, std::string_view constant,
                  FixedTexts& texts) {
  const auto text = FindPythonString(source, constant);
  const auto filled = text ? FillSlots(*text) : std::nullopt;
  if (filled && Contains(*filled, kToolsSlot)) {
    texts.tool_instructions = *filled;
    texts.tool_source = file;
  } else {
    texts.tool_source += fmt::format(" (no readable {} in {})", constant, file);
  }
}

// Which constant is there also tells V4's preview from its later releases.
void ReadEffortTexts(std::string_view source, const std::string& file, FixedTexts& texts) {
  if (const auto numbered = FindPythonString(source, "REASONING_EFFORT_TEMPLATE")) {
    texts.effort.fill(*numbered);
    texts.effort_source = "REASONING_EFFORT_TEMPLATE in " + file;
  } else if (auto table = FindPythonStringDict(source, "REASONING_EFFORT_PROMPTS")) {
    texts.effort = {(*table)["low"], (*table)["high"], (*table)["max"]};
    texts.effort_source = "REASONING_EFFORT_PROMPTS in " + file;
  } else if (const auto text = FindPythonString(source, "REASONING_EFFORT_MAX")) {
    texts.effort.back() = *text;
    texts.effort_source = "REASONING_EFFORT_MAX in " + file;
  }
}

std::string EncoderFile(ChatFormat format) {
  if (format == ChatFormat::kV41) return "encoding/encoding.py";
  return format == ChatFormat::kV4 ? "encoding/encoding_dsv4.py" : std::string(kV32EncoderFile);
}

// GGUF files have no encoder, but llama.cpp's templates hold its texts.
void ReadTemplateTexts(ChatFormat format, std::string_view jinja, FixedTexts& texts) {
  const StringVariables variables = {{"dsml_token", marker::kDsml},
                                     {"thinking_start_token", marker::kThinkBegin},
                                     {"thinking_end_token", marker::kThinkEnd}};
  const auto header = FindJinjaString(jinja, "tools_header", variables);
  const auto footer = FindJinjaString(jinja, "tools_footer", variables);
  if (header && footer) {
    texts.tool_instructions = fmt::format("{}{}\n{}", *header, kToolsSlot, *footer);
    texts.tool_source = "the chat template";
  }
  if (format != ChatFormat::kV4) return;
  // Publishers name their variables differently.
  std::vector<std::string> efforts = FindJinjaLiterals(jinja, "Reasoning Effort:");
  const auto is_max = [](const std::string& text) { return Contains(text, "Beyond maximum"); };
  if (efforts.size() == 1) {
    texts.effort.back() = efforts.front();
    texts.effort_source = "the chat template, which has the preview's table";
  } else if (efforts.size() == 2 && std::ranges::count_if(efforts, is_max) == 1) {
    if (is_max(efforts.front())) std::swap(efforts.front(), efforts.back());
    texts.effort = {"", efforts.front(), efforts.back()};
    texts.effort_source = "the chat template, which has 0731's table";
  }
}

void ReadTrainedTexts(ChatFormat format, const ModelMetadata& metadata, std::string_view jinja,
                      FixedTexts& texts) {
  const bool v4 = IsV4OrLater(format);
  const std::string file = EncoderFile(format);
  if (format == ChatFormat::kV4) {
    texts.effort.back() = kOwnMaxEffort;
    texts.effort_source = "Hadal's own wording, for max only";
  } else if (format == ChatFormat::kV41) {
    texts.effort.fill(std::string(kNumberedEffort));
    texts.effort_source = "built in";
  }
  if (!metadata.Has(file)) {
    texts.tool_source += fmt::format(" (the checkpoint has no {})", file);
    return ReadTemplateTexts(format, ReplaceAll(jinja, "\r\n", "\n"), texts);
  }
  const std::string source = ReplaceAll(metadata.Text(file), "\r\n", "\n");
  ReadToolText(source, file, v4 ? "TOOLS_TEMPLATE" : "TOOLS_SYSTEM_TEMPLATE", texts);
  if (v4) ReadEffortTexts(source, file, texts);
}

}  // namespace

std::string FixedTexts::EffortText(Effort wanted) const {
  return ReplaceAll(effort[wanted.NearestLevel()], kEffortSlot, std::to_string(wanted.value));
}

FixedTexts LoadFixedTexts(ChatFormat format, const ModelMetadata& metadata, std::string_view jinja,
                          const std::filesystem::path& tool_instructions) {
  FixedTexts texts;
  const CallSyntax syntax = TraitsOf(format).calls;
  if (syntax == CallSyntax::kNone) {
    if (tool_instructions.empty()) return texts;
    Fail(ErrorCode::kUnsupported, "--tool-instructions: the {} chat format has no tool calls",
         TraitsOf(format).name);
  }
  texts.tool_instructions = OwnToolInstructions(syntax);
  texts.tool_source = "Hadal's own wording";
  if (IsDsml(syntax)) ReadTrainedTexts(format, metadata, jinja, texts);
  if (!tool_instructions.empty()) {
    texts.tool_instructions = ReadLines(tool_instructions);
    texts.tool_source = tool_instructions.string();
    if (!Contains(texts.tool_instructions, kToolsSlot)) {
      Fail(ErrorCode::kInvalidArgument, "--tool-instructions: {} has no {} to put the tools in",
           texts.tool_source, kToolsSlot);
    }
  }
  return texts;
}

}  // namespace hadal
