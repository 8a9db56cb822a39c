#include "text/reply/stream_search.h"

#include <algorithm>
#include <utility>

#include "text/scan.h"

namespace hadal {

uint32_t SearchPatterns::Pattern::Step(uint32_t length, char byte) const {
  while (length > 0 && text[length] != byte) length = fallback[length];
  return text[length] == byte ? length + 1 : 0;
}

SearchPatterns::SearchPatterns(const std::vector<std::string>& texts) {
  std::vector<Pattern> patterns;
  for (const std::string& text : texts) {
    Pattern pattern{.text = text, .fallback = std::vector<uint32_t>(text.size() + 1)};
    for (size_t length = 1; length < text.size(); ++length) {
      pattern.fallback[length + 1] = pattern.Step(pattern.fallback[length], text[length]);
    }
    patterns.push_back(std::move(pattern));
  }
  patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

std::optional<size_t> StreamSearch::Feed(std::string_view& text, std::string& released) {
  while (!text.empty()) {
    held_ += Take(text, 1);
    std::optional<size_t> match;
    for (size_t i = 0; i < patterns_.size(); ++i) {
      if (pattern(i).empty()) continue;
      matched_[i] = patterns_.Step(i, matched_[i], held_.back());
      if (matched_[i] < pattern(i).size()) continue;
      if (!match || matched_[i] > matched_[*match]) match = i;
    }
    if (match) {
      held_.resize(held_.size() - pattern(*match).size());
      released += Flush();
      return match;
    }
  }
  const size_t undecided = matched_.empty() ? 0 : std::ranges::max(matched_);
  released.append(held_, 0, held_.size() - undecided);
  held_.erase(0, held_.size() - undecided);
  return std::nullopt;
}

std::string StreamSearch::Flush() {
  std::ranges::fill(matched_, 0);
  return std::exchange(held_, {});
}

}  // namespace hadal
