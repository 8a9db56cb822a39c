// The one request type and the one event stream that every protocol, and the terminal, adapts.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/request.h"
#include "server/loop_detector.h"
#include "text/constraints.h"
#include "text/output_parser.h"
#include "text/prompt_encoder.h"

namespace hadal {

// What to do about a `max_tokens` that the context has no room for.
enum class Overflow { kRefuse, kClamp };

struct GenerationRequest {
  std::vector<Prompt> prompts;
  int samples_per_prompt = 1;
  Request settings;  // All but the prompt and `constraint`, and always with `max_tokens`.
  Overflow overflow = Overflow::kRefuse;
  ParserOptions parser;
  std::optional<int> thinking_budget;  // Reasoning is closed after this many tokens.
  LoopRule loop_rule;
  std::optional<ConstraintPlan> constraint;
  // In place of that, if planning it takes too long for the thread that reads requests.
  std::optional<AnswerFormat> unplanned_format;
};

enum class PartKind { kReasoning, kContent, kCall };

// A reply is a sequence of these.
struct Part {
  PartKind kind;
  std::string text;  // Of a call: its arguments.
  std::string name;  // This and the next two are for calls.
  std::string call_id;
  int call_index = 0;
  size_t first_token = 0;  // The range of Choice::tokens that gave it its text.
  size_t end_token = 0;
};

enum class StopReason { kEndOfTurn, kStopString, kLength, kToolCalls, kRepetition, kAborted };

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;
};

// One reply, as far as it has come. Its index is prompt_index * samples_per_prompt + sample.
struct Choice {
  int index = 0;
  int prompt_index = 0;
  std::span<const int32_t> prompt;
  // Entry i scores prompt token i + 1. Empty if the choice was aborted early.
  std::vector<TokenScore> prompt_scores;
  std::vector<int32_t> tokens;
  std::vector<TokenScore> scores;
  std::vector<Part> parts;
  Usage usage;
  std::optional<StopReason> stop;
  std::string matched_stop;

  std::string Text(PartKind kind) const;
  // The reply was ended before the model was done.
  bool IsCutOff() const {
    return stop == StopReason::kLength || stop == StopReason::kRepetition ||
           stop == StopReason::kAborted;
  }
};

struct PartDelta {
  int part = 0;        // In Choice::parts.
  bool opens = false;  // The part is new. A call opens with its name and no text.
  std::string text;
};

// What a choice has gained since its previous update.
struct ChoiceUpdate {
  bool first = false;
  size_t first_token = 0;  // Choice::tokens and Choice::scores are new from here on.
  std::vector<PartDelta> deltas;
};

// Called on worker threads, one call at a time. The last call is OnDone or OnError, unless the
// generation is cancelled. A request that is refused gets OnError without OnAccepted.
class GenerationListener {
 public:
  virtual ~GenerationListener() = default;
  virtual void OnAccepted(std::span<const Choice> choices) = 0;
  virtual void OnUpdate(const Choice& choice, const ChoiceUpdate& update) = 0;
  virtual void OnDone(std::span<const Choice> choices) = 0;
  virtual void OnError(const std::exception& error) = 0;
  // The name under which a choice can be aborted, if it has one.
  virtual std::string IdOf(const Choice& /*choice*/) const { return ""; }
};

// A prompt counts once, however many samples it has.
Usage TotalUsage(std::span<const Choice> choices);

// Adds a part of a reply to the assistant's message that stands for it in a conversation.
void AppendPart(const Part& part, Message& message);

// `prefix` and 24 random hexadecimal digits.
std::string RandomId(std::string_view prefix);

}  // namespace hadal
