#include "text/grammar/reply_constraint.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "text/markers.h"
#include "text/reply/quote_tracker.h"

namespace hadal {
namespace {

void SetAllowed(std::span<uint32_t> mask, int32_t token, bool allowed) {
  constexpr int kWordBits = 32;
  if (token / kWordBits >= std::ssize(mask)) return;
  const uint32_t bit = 1U << token % kWordBits;
  uint32_t& word = mask[token / kWordBits];
  word = allowed ? word | bit : word & ~bit;
}

class ReplyConstraint final : public TokenConstraint {
 public:
  ReplyConstraint(const Tokenizer& tokenizer, std::vector<int32_t> end_tokens,
                  const Grammar& grammar, const GrammarScope& scope)
      : tokenizer_(tokenizer),
        end_tokens_(std::move(end_tokens)),
        think_begin_(tokenizer.FindAddedToken(marker::kThinkBegin)),
        think_end_(tokenizer.FindAddedToken(marker::kThinkEnd)),
        scope_(scope),
        matcher_(grammar.NewMatcher()),
        states_{{.phase = FirstPhase()}} {}

  bool FillMask(std::span<uint32_t> mask) override {
    const Phase phase = states_.back().phase;
    if (phase == Phase::kMatching) return matcher_->FillMask(mask);
    if (scope_.trigger) return false;
    if (phase == Phase::kUndecided) {
      matcher_->FillMask(mask);
      SetAllowed(mask, *think_begin_, true);
    } else {
      std::ranges::fill(mask, ~0U);
      for (const int32_t token : end_tokens_) SetAllowed(mask, token, false);
    }
    return true;
  }

  bool Accept(int32_t token) override {
    const std::optional<State> state = After(states_.back(), token);
    if (!state) return false;
    if (state->num_matched > states_.back().num_matched && !matcher_->Accept(token)) return false;
    states_.push_back(*state);
    return true;
  }

  void Rollback(int num_tokens) override {
    const int num_matched = states_.back().num_matched;
    states_.resize(states_.size() - num_tokens);
    matcher_->Rollback(num_matched - states_.back().num_matched);
  }

  bool IsSlow() const override { return matcher_->IsSlow(); }

  // The matcher is told only of the drafts that would reach it.
  bool Prepare(std::span<const int32_t> drafts) override {
    State state = states_.back();
    bool needed = NeedsMatcher(state);
    std::vector<int32_t> matched;
    for (const int32_t draft : drafts) {
      const std::optional<State> next = After(state, draft);
      if (!next) break;
      if (next->num_matched > state.num_matched) matched.push_back(draft);
      state = *next;
      needed = needed || NeedsMatcher(state);
    }
    return !needed || matcher_->Prepare(matched);
  }

 private:
  enum class Phase : uint8_t { kUndecided, kReasoning, kFreeAnswer, kMatching };

  struct State {
    Phase phase = Phase::kMatching;
    QuoteTracker quotes;
    bool after_bracket = false;  // The answer ends with a "<" that is not quoted.
    int num_matched = 0;         // Tokens that the matcher has taken.
  };

  bool NeedsMatcher(const State& state) const {
    return state.phase == Phase::kMatching || (state.phase == Phase::kUndecided && !scope_.trigger);
  }

  // Nothing if the token is not allowed, whatever the matcher would say.
  std::optional<State> After(State state, int32_t token) const {
    if (state.phase == Phase::kUndecided && token == think_begin_) {
      state.phase = Phase::kReasoning;
    } else if (state.phase == Phase::kReasoning) {
      if (!scope_.trigger && std::ranges::count(end_tokens_, token) > 0) return std::nullopt;
      if (token == think_end_) state.phase = AnswerPhase();
    } else if (state.phase == Phase::kMatching || !scope_.trigger) {
      state.phase = Phase::kMatching;
      ++state.num_matched;
    } else {
      ReadFreeAnswer(token, state);
    }
    return state;
  }

  Phase AnswerPhase() const { return scope_.trigger ? Phase::kFreeAnswer : Phase::kMatching; }

  Phase FirstPhase() const {
    if (scope_.start == ReplyStart::kReasoning) return Phase::kReasoning;
    const bool may_think = scope_.start == ReplyStart::kUndecided && think_begin_ && think_end_;
    return may_think ? Phase::kUndecided : AnswerPhase();
  }

  // Markup that the answer only quotes opens no call, here as in the parser.
  void ReadFreeAnswer(int32_t token, State& state) const {
    if (token == scope_.trigger &&
        (scope_.trigger_follows_bracket ? state.after_bracket : !state.quotes.quoted())) {
      state.phase = Phase::kMatching;
      return;
    }
    for (const char byte : tokenizer_.TokenBytes(token)) {
      if (byte != '\n') state.phase = Phase::kFreeAnswer;
      state.after_bracket = byte == '<' && !state.quotes.quoted();
      state.quotes.Read({&byte, 1});
    }
  }

  const Tokenizer& tokenizer_;
  std::vector<int32_t> end_tokens_;
  std::optional<int32_t> think_begin_;
  std::optional<int32_t> think_end_;
  GrammarScope scope_;
  std::unique_ptr<TokenConstraint> matcher_;
  std::vector<State> states_;  // At the start, and after each token.
};

}  // namespace

std::unique_ptr<TokenConstraint> ConstrainReply(const Tokenizer& tokenizer,
                                                const std::vector<int32_t>& end_tokens,
                                                const Grammar& grammar, const GrammarScope& scope) {
  return std::make_unique<ReplyConstraint>(tokenizer, end_tokens, grammar, scope);
}

}  // namespace hadal
