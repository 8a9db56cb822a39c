#include "text/prompt/prompt_text.h"

#include <charconv>

#include "base/error.h"
#include "text/scan.h"

namespace hadal {
namespace {

void AppendWithImages(const Tokenizer& tokenizer, const Conversation& conversation,
                      std::string_view text, std::vector<int32_t>& tokens,
                      std::vector<ImageSpan>& spans) {
  while (!conversation.images.empty() && text.find(kImageMarkEdge) != std::string_view::npos) {
    tokenizer.AppendPlain(Take(text, text.find(kImageMarkEdge)), tokens);
    size_t index = conversation.images.size();
    std::from_chars(text.data() + 1, text.data() + text.size(), index);
    if (index >= conversation.images.size() || !ConsumePrefix(text, ImageMark(index))) {
      Fail(ErrorCode::kInvalidArgument, "the prompt's text is not valid UTF-8");
    }
    spans.push_back({static_cast<int>(tokens.size()), conversation.images[index]});
    tokens.insert(tokens.end(), spans.back().image->num_tokens, conversation.image_token);
  }
  tokenizer.AppendPlain(text, tokens);
}

}  // namespace

PromptText& PromptText::Markup(std::string_view markup) {
  markup_.push_back({spelling_.size(), markup.size()});
  return Text(markup);
}

PromptText& PromptText::Text(std::string_view text) {
  spelling_ += text;
  return *this;
}

std::vector<int32_t> PromptText::Tokenize(const Tokenizer& tokenizer) const {
  std::vector<ImageSpan> none;
  return Tokenize(tokenizer, {}, none);
}

std::vector<int32_t> PromptText::Tokenize(const Tokenizer& tokenizer,
                                          const Conversation& conversation,
                                          std::vector<ImageSpan>& spans) const {
  const std::string_view spelling = spelling_;
  std::vector<int32_t> tokens;
  size_t done = 0;
  for (auto [begin, size] : markup_) {
    while (const auto match = tokenizer.SearchAddedTokens(spelling.substr(begin, size))) {
      AppendWithImages(tokenizer, conversation, spelling.substr(done, begin + match->begin - done),
                       tokens, spans);
      tokens.push_back(match->token);
      begin += match->end;
      size -= match->end;
      done = begin;
    }
  }
  AppendWithImages(tokenizer, conversation, spelling.substr(done), tokens, spans);
  return tokens;
}

}  // namespace hadal
