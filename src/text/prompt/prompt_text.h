// A prompt being written. It remembers which parts are the format's own markup, because only those
// may become control tokens.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/conversation.h"
#include "text/tokenizer.h"

namespace hadal {

class PromptText {
 public:
  // From the format or the checkpoint.
  PromptText& Markup(std::string_view markup);
  // From the request.
  PromptText& Text(std::string_view text);

  const std::string& Spelling() const { return spelling_; }

  // Unless the text spells a control token, the same as tokenizer.Encode(Spelling()): ordinary
  // characters of markup merge with the text next to them.
  std::vector<int32_t> Tokenize(const Tokenizer& tokenizer) const;
  // Likewise, with a span of tokens for each mark of one of the conversation's images.
  std::vector<int32_t> Tokenize(const Tokenizer& tokenizer, const Conversation& conversation,
                                std::vector<ImageSpan>& spans) const;

 private:
  struct Range {
    size_t begin;
    size_t size;
  };

  std::string spelling_;
  std::vector<Range> markup_;
};

}  // namespace hadal
