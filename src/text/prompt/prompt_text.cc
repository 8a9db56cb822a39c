#include "text/prompt/prompt_text.h"

namespace hadal {

PromptText& PromptText::Markup(std::string_view markup) {
  markup_.push_back({spelling_.size(), markup.size()});
  return Text(markup);
}

PromptText& PromptText::Text(std::string_view text) {
  spelling_ += text;
  return *this;
}

std::vector<int32_t> PromptText::Tokenize(const Tokenizer& tokenizer) const {
  const std::string_view spelling = spelling_;
  std::vector<int32_t> tokens;
  size_t done = 0;
  for (auto [begin, size] : markup_) {
    while (const auto match = tokenizer.SearchAddedTokens(spelling.substr(begin, size))) {
      tokenizer.AppendPlain(spelling.substr(done, begin + match->begin - done), tokens);
      tokens.push_back(match->token);
      begin += match->end;
      size -= match->end;
      done = begin;
    }
  }
  tokenizer.AppendPlain(spelling.substr(done), tokens);
  return tokens;
}

}  // namespace hadal
