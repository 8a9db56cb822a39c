#include "cli/spelling.h"

#include <fmt/core.h>

#include <algorithm>

namespace hadal {
namespace {

constexpr size_t kMaxNameBytes = 100;
constexpr size_t kLeastAbbreviation = 5;

// Letters added, dropped, changed, or swapped with a neighbour.
size_t CountEdits(std::string_view a, std::string_view b) {
  std::vector edits(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& best = edits[i][j];
      best = std::max(i, j);
      if (i == 0 || j == 0) continue;
      best = std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1,
                       edits[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        best = std::min(best, edits[i - 2][j - 2] + 1);
      }
    }
  }
  return edits[a.size()][b.size()];
}

}  // namespace

std::string SuggestName(std::string_view typed, const std::vector<std::string>& names) {
  if (typed.size() > kMaxNameBytes) return "";
  size_t fewest = 1 + std::max<size_t>(typed.size() / 4, 1);
  std::string suggestion;
  for (const std::string& name : names) {
    size_t edits = CountEdits(typed, name);
    // An abbreviation counts as one slip.
    if (typed.size() >= kLeastAbbreviation && name.starts_with(typed)) edits = 1;
    if (edits >= fewest) continue;
    fewest = edits;
    suggestion = fmt::format("; did you mean {}?", name);
  }
  return suggestion;
}

}  // namespace hadal
