#include "text/reply/stream_search.h"

#include <algorithm>
#include <utility>

#include "text/scan.h"

namespace hadal {

size_t StreamSearch::Pattern::Step(size_t length, char byte) const {
  while (length > 0 && text[length] != byte) length = fallback[length];
  return text[length] == byte ? length + 1 : 0;
}

StreamSearch::StreamSearch(const std::vector<std::string>& patterns) {
  for (const std::string& text : patterns) {
    Pattern pattern{.text = text, .fallback = std::vector<size_t>(text.size() + 1)};
    for (size_t length = 1; length < text.size(); ++length) {
      pattern.fallback[length + 1] = pattern.Step(pattern.fallback[length], text[length]);
    }
    patterns_.push_back(std::move(pattern));
  }
}

std::optional<size_t> StreamSearch::Feed(std::string_view& text, std::string& released) {
  while (!text.empty()) {
    held_ += Take(text, 1);
    std::optional<size_t> match;
    for (size_t i = 0; i < patterns_.size(); ++i) {
      Pattern& candidate = patterns_[i];
      if (candidate.text.empty()) continue;
      candidate.matched = candidate.Step(candidate.matched, held_.back());
      if (candidate.matched < candidate.text.size()) continue;
      if (!match || candidate.matched > patterns_[*match].matched) match = i;
    }
    if (match) {
      held_.resize(held_.size() - pattern(*match).size());
      released += Flush();
      return match;
    }
  }
  size_t undecided = 0;
  for (const Pattern& candidate : patterns_) undecided = std::max(undecided, candidate.matched);
  released.append(held_, 0, held_.size() - undecided);
  held_.erase(0, held_.size() - undecided);
  return std::nullopt;
}

std::string StreamSearch::Flush() {
  for (Pattern& candidate : patterns_) candidate.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace hadal
