#include "server/generation.h"

#include <fmt/core.h>

#include <random>

namespace hadal {

std::string Choice::Text(PartKind kind) const {
  std::string text;
  for (const Part& part : parts) {
    if (part.kind == kind) text += part.text;
  }
  return text;
}

Usage TotalUsage(std::span<const Choice> choices) {
  Usage total;
  int counted_prompt = -1;
  for (const Choice& choice : choices) {
    if (choice.prompt_index != counted_prompt) {
      counted_prompt = choice.prompt_index;
      total.prompt_tokens += choice.usage.prompt_tokens;
      total.cached_tokens += choice.usage.cached_tokens;
    }
    total.completion_tokens += choice.usage.completion_tokens;
    total.reasoning_tokens += choice.usage.reasoning_tokens;
  }
  return total;
}

void AppendPart(const Part& part, Message& message) {
  if (part.kind == PartKind::kCall) {
    message.tool_calls.push_back({.id = part.call_id, .name = part.name, .arguments = part.text});
    return;
  }
  std::string& text = part.kind == PartKind::kReasoning ? message.reasoning : message.content;
  if (!text.empty() && !part.text.empty()) text += "\n\n";
  text += part.text;
}

std::string RandomId(std::string_view prefix) {
  thread_local std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace hadal
