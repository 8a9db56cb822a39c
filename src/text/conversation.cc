#include "text/conversation.h"

#include <charconv>

#include "base/ascii.h"

namespace hadal {

int Effort::NearestLevel() const {
  if (2 * value < kLow.value + kHigh.value) return 0;
  return 2 * value < kHigh.value + kMax.value ? 1 : 2;
}

std::optional<Effort> ParseEffort(std::string_view name) {
  const std::string lower = AsciiLower(name);
  if (lower == "minimal" || lower == "low") return Effort::kLow;
  if (lower == "medium" || lower == "high" || lower == "xhigh") return Effort::kHigh;
  if (lower == "max" || lower == "ultra") return Effort::kMax;
  int number = 0;
  const bool is_number = std::from_chars(name.begin(), name.end(), number).ptr == name.end();
  if (is_number && number >= 1 && number <= Effort::kMax.value) return Effort{number};
  return std::nullopt;
}

std::string ImageMark(size_t index) {
  return kImageMarkEdge + std::to_string(index) + kImageMarkEdge;
}

}  // namespace hadal
