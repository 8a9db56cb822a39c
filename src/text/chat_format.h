// The prompt formats of DeepSeek's generations, and what tells them apart.
#pragma once

#include <optional>
#include <string_view>

namespace hadal {

enum class ChatFormat { kV2, kV3, kR1, kR10528, kV31, kV32, kV4, kV41, kChatMl };

enum class ThinkingSupport { kNever, kAlways, kSwitch };

enum class CallSyntax {
  kNone,
  kFencedJson,  // V3 and R1.
  kBareJson,    // V3.1.
  kDsmlV32,
  kDsmlV4,
  kDsmlV41,
};

struct ChatFormatTraits {
  ChatFormat format;
  std::string_view name;  // As --chat-format takes it.
  ThinkingSupport thinking;
  CallSyntax calls;
};

const ChatFormatTraits& TraitsOf(ChatFormat format);

constexpr bool IsDsml(CallSyntax syntax) {
  return syntax == CallSyntax::kDsmlV32 || syntax == CallSyntax::kDsmlV4 ||
         syntax == CallSyntax::kDsmlV41;
}

// These put results in the user's turn, and have efforts, tasks and reminders.
constexpr bool IsV4OrLater(ChatFormat format) {
  return format == ChatFormat::kV4 || format == ChatFormat::kV41;
}

// Throws, with the list of names, if `name` is not one of them.
ChatFormat ParseChatFormat(std::string_view name);

// Recognises a Jinja chat template by its text, without running it.
std::optional<ChatFormat> ClassifyTemplate(std::string_view jinja);

}  // namespace hadal
