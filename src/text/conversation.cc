#include "text/conversation.h"

#include "base/ascii.h"

namespace hadal {

std::optional<Effort> ParseEffort(std::string_view name) {
  const std::string lower = AsciiLower(name);
  if (lower == "minimal" || lower == "low") return Effort::kLow;
  if (lower == "medium" || lower == "high" || lower == "xhigh") return Effort::kHigh;
  if (lower == "max" || lower == "ultra") return Effort::kMax;
  return std::nullopt;
}

}  // namespace hadal
