#include "text/reply/marked_text.h"

#include <algorithm>
#include <array>

#include "text/markers.h"

namespace hadal {
namespace {

// In the order of the marks.
constexpr std::array<std::string_view, 8> kSpellings = {
    marker::kThinkBegin, marker::kThinkEnd,  marker::kDsml,    marker::kCallsBegin,
    marker::kCallsEnd,   marker::kCallBegin, marker::kCallEnd, marker::kCallSeparator};

// The marks that mean something in a reply.
std::string MarksOf(const ReplySyntax& syntax) {
  std::string marks;
  if (syntax.start != ReplyStart::kVerbatim)
    marks.append(mark::kThinkBegin).append(mark::kThinkEnd);
  if (IsDsml(syntax.calls)) {
    marks.append(mark::kDsml);
  } else if (syntax.calls != CallSyntax::kNone) {
    marks.append(mark::kCallsBegin).append(mark::kCallsEnd).append(mark::kCallBegin);
    marks.append(mark::kCallEnd).append(mark::kCallSeparator);
  }
  return marks;
}

}  // namespace

std::string Unmark(std::string_view marked) {
  std::string text;
  for (const char byte : marked) {
    if (IsMark(byte)) {
      text += kSpellings[byte - mark::kThinkBegin.front()];
    } else {
      text += byte;
    }
  }
  return text;
}

MarkingDecoder::MarkingDecoder(const Tokenizer& tokenizer, const ReplySyntax& syntax,
                               SpecialTokens special)
    : detokenizer_(tokenizer, special) {
  std::vector<std::string> spellings;
  for (const char one_mark : MarksOf(syntax)) {
    std::string spelling = Unmark({&one_mark, 1});
    if (const auto token = tokenizer.FindAddedToken(spelling)) {
      token_marks_.push_back({*token, one_mark});
    } else {
      spellings.push_back(std::move(spelling));
      spelling_marks_.push_back(one_mark);
    }
  }
  spellings_ = StreamSearch(spellings);
  if (syntax.calls == CallSyntax::kNone) return;
  // These belong around results, which a model sometimes makes up.
  for (const std::string_view spelling :
       {marker::kOutputsBegin, marker::kOutputsEnd, marker::kOutputBegin, marker::kOutputEnd}) {
    if (const auto token = tokenizer.FindAddedToken(spelling)) hidden_tokens_.push_back(*token);
  }
}

void MarkingDecoder::Push(int32_t token, std::string& marked) {
  if (std::ranges::count(hidden_tokens_, token) > 0) return;
  const auto found = std::ranges::find(token_marks_, token, &TokenMark::token);
  if (found == token_marks_.end()) return AppendText(detokenizer_.Push(token), marked);
  Flush(marked);
  marked += found->mark;
}

void MarkingDecoder::Flush(std::string& marked) {
  AppendText(detokenizer_.Flush(), marked);
  marked += spellings_.Flush();
}

void MarkingDecoder::AppendText(std::string_view text, std::string& marked) {
  while (const auto match = spellings_.Feed(text, marked)) marked += spelling_marks_[*match];
}

}  // namespace hadal
