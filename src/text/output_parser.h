// Splits a model's output into reasoning, content and tool calls as it is generated. One parser
// serves one sequence, on one thread at a time, and borrows the tokenizer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/chat_format.h"
#include "text/conversation.h"
#include "text/reply/stream_search.h"
#include "text/tokenizer.h"

namespace hadal {

enum class ReplyStart {
  kVerbatim,    // A raw completion or a continued answer: white space is kept.
  kAnswer,      // Line breaks before the answer are dropped.
  kAfterColon,  // V2: so is the space that follows "Assistant:".
  kReasoning,   // The prompt left <think> open.
  kUndecided,   // The model opens <think> itself, if it thinks.
};

// What the end of a prompt says about the reply. The default describes a raw completion.
struct ReplySyntax {
  ReplyStart start = ReplyStart::kVerbatim;
  CallSyntax calls = CallSyntax::kNone;  // kNone when the prompt offers no tools.
  std::vector<Tool> tools;
  std::vector<int32_t> opening;  // The part of the reply that the prompt wrote: a forced call.
  ToolChoice choice = ToolChoice::kAuto;
  std::string named_tool;  // With kNamed. The reply stops after its call, whatever the options say.
  // Set in place of `calls` if the model knows a syntax but has nothing to call. Such blocks are
  // dropped, unless special tokens are kept.
  CallSyntax unwanted_calls = CallSyntax::kNone;
};

struct ParserOptions {
  SearchPatterns stop;        // Matched in content only, never in reasoning or calls.
  bool include_stop = false;  // Whether a matched stop string is part of the content.
  SpecialTokens special = SpecialTokens::kSkip;
  bool parallel_calls = true;  // If false, the reply stops after its first call.
};

struct OutputDelta {
  enum class Kind {
    kReasoning,
    kContent,
    kCallName,       // Opens a call, and holds its whole name.
    kCallArguments,  // The pieces of a finished call join into a JSON object.
  };
  Kind kind;
  std::string text;    // Valid UTF-8, and never empty.
  int call_index = 0;  // Counts from 0.

  bool operator==(const OutputDelta&) const = default;
};

class OutputParser {
 public:
  OutputParser(const Tokenizer& tokenizer, ReplySyntax syntax, ParserOptions options = {});
  OutputParser(OutputParser&&) noexcept;
  OutputParser& operator=(OutputParser&&) noexcept;
  ~OutputParser();

  // Appends to `deltas` what the tokens settle, joining text to the last delta if it is of the
  // same kind and call. Returns how many tokens were used: fewer than given once stopped().
  size_t Push(std::span<const int32_t> tokens, std::vector<OutputDelta>& deltas);
  // Appends the text that was held back. Call it once, when generation ends for any reason.
  void Finish(std::vector<OutputDelta>& deltas);

  // The reply is over, and the caller should cancel generation.
  bool stopped() const;
  const std::optional<std::string>& matched_stop() const;

  bool in_reasoning() const;
  int num_reasoning_tokens() const;  // The closing </think> counts.
  // The reply has calls and none was cut off. The finish reason is then "tool_calls", unless
  // generation ran out of tokens.
  bool made_calls() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace hadal
