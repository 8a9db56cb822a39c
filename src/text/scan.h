// Small operations on ASCII and bytes, for the text layer's scanners.
#pragma once

#include <string>
#include <string_view>

namespace hadal {

inline constexpr std::string_view kAsciiSpace = " \t\r\n";

inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Removes and returns the first `count` bytes of `text`, or all if it is shorter.
inline std::string_view Take(std::string_view& text, size_t count) {
  const std::string_view taken = text.substr(0, count);
  text.remove_prefix(taken.size());
  return taken;
}

inline bool ConsumePrefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

inline void SkipAny(std::string_view& text, std::string_view bytes) {
  Take(text, text.find_first_not_of(bytes));
}

inline std::string_view TrimSpace(std::string_view text) {
  SkipAny(text, kAsciiSpace);
  return text.substr(0, text.find_last_not_of(kAsciiSpace) + 1);
}

inline std::string ReplaceAll(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  while (!text.empty()) {
    result += Take(text, text.find(from));
    if (ConsumePrefix(text, from)) result += to;
  }
  return result;
}

}  // namespace hadal
