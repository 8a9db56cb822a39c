// Searches text that arrives in pieces, in time linear in its length.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

// Finds the pattern that ends first, and of those the longest, so the result does not depend on
// how the text was cut. If text and patterns are valid UTF-8, so is every part that it releases.
class StreamSearch {
 public:
  // An empty pattern never matches.
  explicit StreamSearch(const std::vector<std::string>& patterns = {});

  // Consumes `text` up to the end of the first match and returns that pattern's index. Appends to
  // `released` what precedes the match, or, with no match, what can no longer be part of one.
  std::optional<size_t> Feed(std::string_view& text, std::string& released);
  // Returns the text that was held back, and starts afresh.
  std::string Flush();

  const std::string& pattern(size_t index) const { return patterns_[index].text; }

 private:
  // Knuth, Morris and Pratt's automaton.
  struct Pattern {
    std::string text;
    std::vector<size_t> fallback;  // For each length matched, the next shorter one that also is.
    size_t matched = 0;

    size_t Step(size_t length, char byte) const;
  };

  std::vector<Pattern> patterns_;
  std::string held_;
};

}  // namespace hadal
