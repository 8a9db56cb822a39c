#include "text/chat_format.h"

#include <algorithm>
#include <array>
#include <string>

#include "base/ascii.h"
#include "base/error.h"
#include "text/markers.h"
#include "text/scan.h"

namespace hadal {
namespace {

constexpr std::array<ChatFormatTraits, 9> kFormats = {{
    {ChatFormat::kV2, "v2", ThinkingSupport::kNever, CallSyntax::kNone},
    {ChatFormat::kV3, "v3", ThinkingSupport::kNever, CallSyntax::kFencedJson},
    {ChatFormat::kR1, "r1", ThinkingSupport::kAlways, CallSyntax::kFencedJson},
    {ChatFormat::kR10528, "r1-0528", ThinkingSupport::kAlways, CallSyntax::kFencedJson},
    {ChatFormat::kV31, "v3.1", ThinkingSupport::kSwitch, CallSyntax::kBareJson},
    {ChatFormat::kV32, "v3.2", ThinkingSupport::kSwitch, CallSyntax::kDsmlV32},
    {ChatFormat::kV4, "v4", ThinkingSupport::kSwitch, CallSyntax::kDsmlV4},
    {ChatFormat::kV41, "v4.1", ThinkingSupport::kSwitch, CallSyntax::kDsmlV41},
    {ChatFormat::kChatMl, "chatml", ThinkingSupport::kNever, CallSyntax::kNone},
}};

// So that "DeepSeek-V3.1", "deepseek_v31" and "v3.1" are one name.
std::string Canonical(std::string_view name) {
  std::string canonical = ReplaceAll(AsciiLower(name), "deepseek", "");
  std::erase_if(canonical, [](char c) { return c == '.' || c == '-' || c == '_'; });
  return canonical;
}

}  // namespace

const ChatFormatTraits& TraitsOf(ChatFormat format) {
  return *std::ranges::find(kFormats, format, &ChatFormatTraits::format);
}

ChatFormat ParseChatFormat(std::string_view name) {
  std::string names;
  for (const ChatFormatTraits& traits : kFormats) {
    if (Canonical(traits.name) == Canonical(name)) return traits.format;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", traits.name);
  }
  Fail(ErrorCode::kInvalidArgument, "--chat-format: unknown format \"{}\"; expected one of {}",
       name, names);
}

std::optional<ChatFormat> ClassifyTemplate(std::string_view jinja) {
  const auto has = [&](std::string_view part) { return Contains(jinja, part); };
  if (has(marker::kChatMlBegin)) return ChatFormat::kChatMl;
  if (has("'User: '") || has("\"User: \"")) return ChatFormat::kV2;
  if (!has(marker::kUser) || !has(marker::kAssistant)) return std::nullopt;
  // Community templates for the generations that ship none.
  if (has(marker::kDsml) && has(marker::kSystem)) return ChatFormat::kV41;
  if (has(marker::kDsml)) return has("function_calls") ? ChatFormat::kV32 : ChatFormat::kV4;
  // People add a thinking switch to R1's templates, so the cue and the calls' syntax come first.
  if (has("<think>\n") || has("<think>\\n")) return ChatFormat::kR1;
  const bool fenced_calls = has("```json") || has(marker::kOutputsBegin);
  if (has("thinking") && !fenced_calls) return ChatFormat::kV31;
  return has(marker::kThinkEnd) ? ChatFormat::kR10528 : ChatFormat::kV3;
}

}  // namespace hadal
