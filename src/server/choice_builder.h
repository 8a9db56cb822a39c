// Turns the engine's tokens for one reply into a Choice. It decides what to ask of the engine, but
// never calls it. One thread at a time may use it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/generation.h"

namespace hadal {

class ChoiceBuilder {
 public:
  // What the engine's request is to do after an event.
  enum class Next {
    kContinue,
    kRestart,  // Tokens were written into the reply: replace the request by NextRequest().
    kEnd,
  };

  struct Context {
    const Tokenizer* tokenizer = nullptr;  // Without one, choices have tokens and no parts.
    std::optional<int32_t> end_of_thinking;
    int context_length = 0;
  };

  // Borrows all three. `choice` comes with its indices set.
  ChoiceBuilder(const GenerationRequest& request, const Context& context, Choice& choice);

  Request NextRequest() const;
  Next Consume(RequestEvent event, ChoiceUpdate& update);
  // Ends an unfinished reply where it stands.
  void Abort(ChoiceUpdate& update);

 private:
  Next TakeTokens(RequestEvent& event);
  void Append(int32_t token, TokenScore score);
  void Parse(int32_t token);
  void AddToParts(std::vector<OutputDelta> deltas);
  Next Write(std::span<const int32_t> tokens);
  bool IsOverThinkingBudget() const;
  void Finish(StopReason reason);
  void Publish(ChoiceUpdate& update);

  const GenerationRequest& request_;
  const Context& context_;
  Choice& choice_;
  std::optional<OutputParser> parser_;
  LoopDetector loops_;
  std::vector<PartDelta> deltas_;  // Since the last update.
  size_t num_parsed_ = 0;          // Tokens.
  size_t num_placed_ = 0;          // Of those, the ones that belong to a part, or to none for good.
  std::span<const int32_t> after_thinking_;  // A forced call's opening that is yet to be written.
  int max_tokens_;
  bool begun_ = false;
};

}  // namespace hadal
