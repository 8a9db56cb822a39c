// Searches text that arrives in pieces, in time linear in its length.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

// Strings to search for. Their tables are built once and never change, so copies share them, on
// any number of threads. An empty pattern never matches.
class SearchPatterns {
 public:
  SearchPatterns() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): it stands for the list of its strings.
  SearchPatterns(const std::vector<std::string>& texts);
  SearchPatterns(std::initializer_list<std::string> texts) : SearchPatterns(std::vector(texts)) {}

  size_t size() const { return patterns_ == nullptr ? 0 : patterns_->size(); }
  bool empty() const { return size() == 0; }
  const std::string& operator[](size_t index) const { return (*patterns_)[index].text; }

  // How much of a pattern is matched after `byte`, if `length` bytes were before it.
  uint32_t Step(size_t index, uint32_t length, char byte) const {
    return (*patterns_)[index].Step(length, byte);
  }

 private:
  // Knuth, Morris and Pratt's automaton.
  struct Pattern {
    std::string text;
    std::vector<uint32_t> fallback;  // For each length matched, the next shorter one that also is.

    uint32_t Step(uint32_t length, char byte) const;
  };

  std::shared_ptr<const std::vector<Pattern>> patterns_;
};

// Finds the pattern that ends first, and of those the longest, so the result does not depend on
// how the text was cut. If text and patterns are valid UTF-8, so is every part that it releases.
class StreamSearch {
 public:
  explicit StreamSearch(const SearchPatterns& patterns = {})
      : patterns_(patterns), matched_(patterns.size()) {}

  // Consumes `text` up to the end of the first match and returns that pattern's index. Appends to
  // `released` what precedes the match, or, with no match, what can no longer be part of one.
  std::optional<size_t> Feed(std::string_view& text, std::string& released);
  // Returns the text that was held back, and starts afresh.
  std::string Flush();

  const std::string& pattern(size_t index) const { return patterns_[index]; }

 private:
  SearchPatterns patterns_;
  std::vector<uint32_t> matched_;  // Of each pattern, in bytes.
  std::string held_;
};

}  // namespace hadal
