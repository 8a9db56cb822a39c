// For keywords that are accepted in any letter case.
#pragma once

#include <string>
#include <string_view>

namespace hadal {

// Leaves every byte but A to Z as it is, whatever the locale.
inline std::string AsciiLower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

}  // namespace hadal
