// Marked text is UTF-8 in which each control token of a reply is one byte that UTF-8 never uses.
// The parsers thus work on plain strings, yet cannot mistake a spelling for the token itself.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/detokenizer.h"
#include "text/output_parser.h"
#include "text/reply/stream_search.h"

namespace hadal {

namespace mark {

inline constexpr std::string_view kThinkBegin = "\xF8";
inline constexpr std::string_view kThinkEnd = "\xF9";
inline constexpr std::string_view kDsml = "\xFA";
inline constexpr std::string_view kCallsBegin = "\xFB";
inline constexpr std::string_view kCallsEnd = "\xFC";
inline constexpr std::string_view kCallBegin = "\xFD";
inline constexpr std::string_view kCallEnd = "\xFE";
inline constexpr std::string_view kCallSeparator = "\xFF";

}  // namespace mark

constexpr bool IsMark(char byte) { return static_cast<uint8_t>(byte) >= 0xF8; }

// Plain text, with each mark spelled out.
std::string Unmark(std::string_view marked);

// Decodes a reply to marked text. It marks only the tokens that mean something in that reply.
// Where the vocabulary has no such token, as with tool calls in R1's distills, the spelling counts.
class MarkingDecoder {
 public:
  MarkingDecoder(const Tokenizer& tokenizer, const ReplySyntax& syntax, SpecialTokens special);

  void Push(int32_t token, std::string& marked);
  void Flush(std::string& marked);

 private:
  struct TokenMark {
    int32_t token;
    char mark;
  };

  void AppendText(std::string_view text, std::string& marked);

  Detokenizer detokenizer_;
  std::vector<TokenMark> token_marks_;
  std::vector<int32_t> hidden_tokens_;
  StreamSearch spellings_;
  std::string spelling_marks_;  // By the index of the pattern.
};

}  // namespace hadal
