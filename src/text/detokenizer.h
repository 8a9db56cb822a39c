// Turns a stream of tokens into text without splitting a character. One per sequence.
#pragma once

#include <cstdint>
#include <string>

#include "text/tokenizer.h"

namespace hadal {

// Each returned piece is valid UTF-8, and the pieces add up to Tokenizer::Decode of the stream.
class Detokenizer {
 public:
  explicit Detokenizer(const Tokenizer& tokenizer, SpecialTokens special = SpecialTokens::kKeep)
      : tokenizer_(&tokenizer), special_(special) {}

  // The characters that `token` completes.
  std::string Push(int32_t token);
  // U+FFFD if the stream ended inside a character, and otherwise nothing.
  std::string Flush();

 private:
  const Tokenizer* tokenizer_;
  SpecialTokens special_;
  std::string held_;  // The start of an unfinished character.
};

}  // namespace hadal
