// Tokens become marked text, and a small state machine sends that text to the reasoning, the
// content or a CallReader. It moves one token at a time, so how tokens are grouped changes nothing.
//
// A well-formed block of calls in the answer is streamed. Any other block (quoted, inside the
// reasoning, or with a wrong outer tag) is held back, and counts only if it holds finished calls to
// declared tools. If it is quoted or in the reasoning, nothing may follow it either; otherwise it
// is released as the text that it was. Markup that is not quoted never becomes content.
#include "text/output_parser.h"

#include <algorithm>
#include <utility>

#include "text/json_text.h"
#include "text/reply/call_reader.h"
#include "text/reply/marked_text.h"
#include "text/reply/quote_tracker.h"
#include "text/reply/stream_search.h"
#include "text/scan.h"

namespace hadal {
namespace {

using Kind = OutputDelta::Kind;

constexpr size_t kLongestMarkedOpener = 3;  // "</" and a mark.

// The kBefore phases drop the white space that a format puts in front of the text.
enum class Phase { kUndecided, kBeforeReasoning, kReasoning, kBeforeSpace, kBeforeAnswer, kAnswer };

Phase FirstPhase(ReplyStart start) {
  switch (start) {
    case ReplyStart::kVerbatim:
      return Phase::kAnswer;
    case ReplyStart::kAnswer:
      return Phase::kBeforeAnswer;
    case ReplyStart::kAfterColon:
      return Phase::kBeforeSpace;
    case ReplyStart::kReasoning:
      return Phase::kReasoning;
    case ReplyStart::kUndecided:
      break;
  }
  return Phase::kUndecided;
}

// What interrupts reasoning or content. </think> is pattern 0.
std::vector<std::string> Interruptions(CallSyntax calls) {
  std::vector<std::string> patterns = CallReader::Openers(calls);
  patterns.emplace(patterns.begin(), mark::kThinkEnd);
  return patterns;
}

bool AreFinishedCalls(std::span<const CallEvent> events, std::span<const Tool> tools) {
  std::string arguments;
  for (const auto& [kind, text] : events) {
    if (kind == CallEvent::Kind::kName) {
      if (std::ranges::count(tools, text, &Tool::name) == 0) return false;
    } else if (kind == CallEvent::Kind::kArguments) {
      arguments += text;
    } else if (!SplitJsonObject(std::exchange(arguments, {}))) {
      return false;
    }
  }
  return !events.empty() && events.back().kind == CallEvent::Kind::kEnd;
}

// The syntax to read. Unwanted calls are read like those of undeclared tools.
ReplySyntax WithUnwantedCalls(ReplySyntax syntax, SpecialTokens special) {
  if (syntax.calls == CallSyntax::kNone && special == SpecialTokens::kSkip) {
    syntax.calls = syntax.unwanted_calls;
    syntax.tools.clear();
  }
  return syntax;
}

bool IsCallMark(char byte) {
  return IsMark(byte) && byte != mark::kThinkBegin.front() && byte != mark::kThinkEnd.front();
}

void AppendDelta(OutputDelta delta, std::vector<OutputDelta>& deltas) {
  if (delta.text.empty()) return;
  if (!deltas.empty() && deltas.back().kind == delta.kind && delta.kind != Kind::kCallName &&
      deltas.back().call_index == delta.call_index) {
    deltas.back().text += delta.text;
  } else {
    deltas.push_back(std::move(delta));
  }
}

}  // namespace

class OutputParser::State {
 public:
  State(const Tokenizer& tokenizer, ReplySyntax syntax, ParserOptions options)
      : syntax_(WithUnwantedCalls(std::move(syntax), options.special)),
        options_(std::move(options)),
        decoder_(tokenizer, syntax_, options_.special),
        interruptions_(Interruptions(syntax_.calls)),
        stops_(options_.stop),
        phase_(FirstPhase(syntax_.start)) {
    for (const int32_t token : syntax_.opening) Push(token);
  }

  void Push(int32_t token) {
    const bool was_reasoning = in_reasoning();
    decoder_.Push(token, pending_);
    Advance();
    if (was_reasoning || in_reasoning()) ++num_reasoning_tokens_;
  }

  void Finish() {
    decoder_.Flush(pending_);
    Advance();
    if (block_ && !stopped_) FinishBlock();
    WriteText(CurrentKind(), interruptions_.Flush());
    if (!matched_stop_) AppendDelta({Kind::kContent, stops_.Flush()}, deltas_);
  }

  void MoveDeltasTo(std::vector<OutputDelta>& deltas) {
    for (OutputDelta& delta : deltas_) AppendDelta(std::move(delta), deltas);
    deltas_.clear();
  }

  bool stopped() const { return stopped_; }
  const std::optional<std::string>& matched_stop() const { return matched_stop_; }
  bool in_reasoning() const {
    return phase_ == Phase::kBeforeReasoning || phase_ == Phase::kReasoning;
  }
  int num_reasoning_tokens() const { return num_reasoning_tokens_; }
  bool made_calls() const { return num_calls_ > 0 && !call_open_; }

 private:
  struct Block {
    std::unique_ptr<CallReader> reader;
    Kind text_kind;         // What it is if it turns out not to be calls.
    bool in_plain_answer;   // Neither reasoning nor quoted.
    std::string text;       // All that was read of it, until it is streamed.
    bool streamed = false;  // A call has been reported, so it can no longer become text.
    bool ended = false;     // By </think>.
  };

  bool IsBlockTrusted() const {
    return block_->in_plain_answer && block_->reader->well_opened() && !syntax_.tools.empty();
  }

  Kind CurrentKind() const { return in_reasoning() ? Kind::kReasoning : Kind::kContent; }

  // Consumes pending_, except for the start of a tag that a block is waiting to see whole.
  void Advance() {
    while (!pending_.empty() && !stopped_) {
      if (block_) {
        if (!ReadBlock()) return;
      } else if (phase_ == Phase::kReasoning || phase_ == Phase::kAnswer) {
        ReadText();
      } else {
        ReadLeadingSpace();
      }
    }
  }

  void KeepPending(std::string_view rest) { pending_.erase(0, pending_.size() - rest.size()); }

  void ReadLeadingSpace() {
    std::string_view rest = pending_;
    if (phase_ == Phase::kBeforeSpace) {
      ConsumePrefix(rest, " ");
      phase_ = Phase::kBeforeAnswer;
    }
    SkipAny(rest, "\n");
    if (phase_ == Phase::kUndecided && ConsumePrefix(rest, mark::kThinkBegin)) {
      phase_ = Phase::kBeforeReasoning;
    } else if (phase_ == Phase::kBeforeReasoning) {
      if (!rest.empty()) phase_ = Phase::kReasoning;
    } else if (!rest.empty() && !ConsumePrefix(rest, mark::kThinkEnd)) {
      phase_ = Phase::kAnswer;
    }
    KeepPending(rest);
  }

  void ReadText() {
    std::string_view rest = pending_;
    std::string text;
    const std::optional<size_t> match = interruptions_.Feed(rest, text);
    KeepPending(rest);
    WriteText(CurrentKind(), text);
    if (!match) return;
    if (*match > 0) {
      OpenBlock(interruptions_.pattern(*match));
    } else if (in_reasoning()) {
      phase_ = Phase::kBeforeAnswer;
    } else {
      WriteText(Kind::kContent, mark::kThinkEnd);
    }
  }

  // Stray marks are left out of the content, unless it quotes them.
  void WriteText(Kind kind, std::string_view marked, bool quoted = false) {
    if (stopped_) return;
    if (kind == Kind::kReasoning) return AppendDelta({kind, Unmark(marked)}, deltas_);
    std::string text;
    for (const char byte : marked) {
      if (IsCallMark(byte) && !quoted && !quotes_.quoted()) continue;
      const std::string spelling = Unmark({&byte, 1});
      quotes_.Read(spelling);
      text += spelling;
    }
    std::string_view rest = text;
    std::string content;
    if (const auto match = stops_.Feed(rest, content)) {
      matched_stop_ = stops_.pattern(*match);
      stopped_ = true;
      if (options_.include_stop) content += *matched_stop_;
    }
    AppendDelta({kind, std::move(content)}, deltas_);
  }

  void OpenBlock(std::string_view opener) {
    const bool quoted = opener.starts_with('\n') ? quotes_.in_code() : quotes_.quoted();
    block_ = {.reader = CallReader::Create(syntax_.calls, syntax_.tools),
              .text_kind = CurrentKind(),
              .in_plain_answer = !in_reasoning() && !quoted,
              .text = std::string(Take(opener, opener.find_first_not_of('\n')))};
    pending_.insert(0, opener);
  }

  // Returns false if it needs more text.
  bool ReadBlock() {
    std::string_view rest = pending_;
    if (block_->ended) {
      SkipAny(rest, kAsciiSpace);
      KeepPending(rest);
      if (!pending_.empty()) LeaveBlock();
      return true;
    }
    // Markup that was only mentioned in the reasoning must not swallow the end of it.
    const size_t think_end = in_reasoning() ? rest.find(mark::kThinkEnd) : std::string::npos;
    rest = rest.substr(0, think_end);
    const size_t available = rest.size();
    const CallReader::Status status = block_->reader->Read(rest);
    if (!block_->streamed) block_->text.append(pending_, 0, available - rest.size());
    pending_.erase(0, available - rest.size());
    if (IsBlockTrusted()) ReportCalls();

    if (status == CallReader::Status::kNeedsMore && think_end == std::string::npos) return false;
    if (in_reasoning() && pending_.starts_with(mark::kThinkEnd) && HoldsFinishedCalls()) {
      pending_.erase(0, mark::kThinkEnd.size());
      phase_ = Phase::kBeforeAnswer;
      block_->ended = true;
    } else {
      LeaveBlock();
    }
    return true;
  }

  bool HoldsFinishedCalls() const {
    return AreFinishedCalls(block_->reader->events(), syntax_.tools);
  }

  void LeaveBlock() {
    // If the reader took nothing, pass over the opener's first bytes, or it would match again.
    if (!block_->streamed && TrimSpace(block_->text).empty()) {
      const size_t first_mark = std::ranges::find_if(pending_, IsMark) - pending_.begin();
      const size_t size = first_mark < kLongestMarkedOpener ? first_mark + 1 : 1;
      block_->text.append(pending_, 0, std::min(size, pending_.size()));
      pending_.erase(0, size);
    }
    if (block_->in_plain_answer && HoldsFinishedCalls()) ReportCalls();
    ReleaseBlock();
  }

  void FinishBlock() {
    if (HoldsFinishedCalls()) ReportCalls();
    block_->text += pending_;
    ReleaseBlock();
  }

  // Of a block that was not calls, or was cut off, the markup is dropped unless it was quoted.
  void ReleaseBlock() {
    const bool markup = block_->in_plain_answer && std::ranges::any_of(block_->text, IsCallMark);
    if (!block_->streamed && !markup) WriteText(block_->text_kind, block_->text, /*quoted=*/true);
    block_.reset();
  }

  void ReportCalls() {
    for (auto& [kind, text] : std::exchange(block_->reader->events(), {})) {
      if (stopped_) return;
      block_->streamed = true;
      call_open_ = kind != CallEvent::Kind::kEnd;
      if (kind == CallEvent::Kind::kName) {
        // The content is over, so what looked like the start of a stop string was not one.
        AppendDelta({Kind::kContent, stops_.Flush()}, deltas_);
        AppendDelta({Kind::kCallName, std::move(text), num_calls_++}, deltas_);
      } else if (kind == CallEvent::Kind::kArguments) {
        AppendDelta({Kind::kCallArguments, std::move(text), num_calls_ - 1}, deltas_);
      } else {
        stopped_ = syntax_.choice == ToolChoice::kNamed || !options_.parallel_calls;
      }
    }
  }

  const ReplySyntax syntax_;
  const ParserOptions options_;
  MarkingDecoder decoder_;
  StreamSearch interruptions_;
  StreamSearch stops_;
  QuoteTracker quotes_;

  Phase phase_;
  std::string pending_;  // Marked text that has been decoded but not read.
  std::optional<Block> block_;
  std::vector<OutputDelta> deltas_;

  std::optional<std::string> matched_stop_;
  int num_reasoning_tokens_ = 0;
  int num_calls_ = 0;
  bool call_open_ = false;
  bool stopped_ = false;
};

OutputParser::OutputParser(const Tokenizer& tokenizer, ReplySyntax syntax, ParserOptions options)
    : state_(std::make_unique<State>(tokenizer, std::move(syntax), std::move(options))) {}

OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

size_t OutputParser::Push(std::span<const int32_t> tokens, std::vector<OutputDelta>& deltas) {
  size_t used = 0;
  while (used < tokens.size() && !stopped()) state_->Push(tokens[used++]);
  state_->MoveDeltasTo(deltas);
  return used;
}

void OutputParser::Finish(std::vector<OutputDelta>& deltas) {
  state_->Finish();
  state_->MoveDeltasTo(deltas);
}

bool OutputParser::stopped() const { return state_->stopped(); }
const std::optional<std::string>& OutputParser::matched_stop() const {
  return state_->matched_stop();
}
bool OutputParser::in_reasoning() const { return state_->in_reasoning(); }
int OutputParser::num_reasoning_tokens() const { return state_->num_reasoning_tokens(); }
bool OutputParser::made_calls() const { return state_->made_calls(); }

}  // namespace hadal
