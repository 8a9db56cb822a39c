// The spellings of DeepSeek's control tokens and tags. Ids differ between checkpoints, and are
// always looked up by spelling. The bar is U+FF5C and the gap is U+2581.
#pragma once

#include <string_view>

#include "text/chat_format.h"

namespace hadal::marker {

inline constexpr std::string_view kBos = "<｜begin▁of▁sentence｜>";
inline constexpr std::string_view kEos = "<｜end▁of▁sentence｜>";
inline constexpr std::string_view kSystem = "<｜System｜>";
inline constexpr std::string_view kUser = "<｜User｜>";
inline constexpr std::string_view kAssistant = "<｜Assistant｜>";
inline constexpr std::string_view kLatestReminder = "<｜latest_reminder｜>";
inline constexpr std::string_view kThinkBegin = "<think>";
inline constexpr std::string_view kThinkEnd = "</think>";

inline constexpr std::string_view kCallsBegin = "<｜tool▁calls▁begin｜>";
inline constexpr std::string_view kCallsEnd = "<｜tool▁calls▁end｜>";
inline constexpr std::string_view kCallBegin = "<｜tool▁call▁begin｜>";
inline constexpr std::string_view kCallEnd = "<｜tool▁call▁end｜>";
inline constexpr std::string_view kCallSeparator = "<｜tool▁sep｜>";
inline constexpr std::string_view kOutputsBegin = "<｜tool▁outputs▁begin｜>";
inline constexpr std::string_view kOutputsEnd = "<｜tool▁outputs▁end｜>";
inline constexpr std::string_view kOutputBegin = "<｜tool▁output▁begin｜>";
inline constexpr std::string_view kOutputEnd = "<｜tool▁output▁end｜>";

inline constexpr std::string_view kDsml = "｜DSML｜";

inline constexpr std::string_view kFimBegin = "<｜fim▁begin｜>";
inline constexpr std::string_view kFimHole = "<｜fim▁hole｜>";
inline constexpr std::string_view kFimEnd = "<｜fim▁end｜>";

inline constexpr std::string_view kChatMlBegin = "<|im_start|>";
inline constexpr std::string_view kChatMlEnd = "<|im_end|>";

// The name of the tag around a block of DSML calls.
constexpr std::string_view DsmlBlockName(CallSyntax syntax) {
  if (syntax == CallSyntax::kDsmlV41) return "calls";
  return syntax == CallSyntax::kDsmlV32 ? "function_calls" : "tool_calls";
}

// What stands between kDsml and the name of a tag.
constexpr std::string_view DsmlGap(CallSyntax syntax) {
  return syntax == CallSyntax::kDsmlV41 ? " " : "";
}

}  // namespace hadal::marker
