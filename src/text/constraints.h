// Holds replies to a response format, and tool calls to their syntax and schemas.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "base/token_constraint.h"
#include "text/answer_format.h"
#include "text/grammar/grammar_cache.h"
#include "text/grammar/reply_constraint.h"
#include "text/output_parser.h"
#include "text/tokenizer.h"

namespace hadal {

// What a reply will be held to, before it is compiled.
struct ConstraintPlan {
  std::vector<GrammarSource> candidates;  // The first that compiles is used.
  GrammarScope scope;
  std::vector<int32_t> opening;  // The part of the reply that is in the prompt.
};

// Nothing if the reply is free. Throws kInvalidArgument for most bad schemas. The most complex take
// about a second, and RunInterruptibly can end that.
std::optional<ConstraintPlan> PlanConstraint(const Tokenizer& tokenizer, const ReplySyntax& reply,
                                             const AnswerFormat& format);

// One for each model. Any thread may use it, and it borrows the tokenizer.
class Constraints {
 public:
  // `vocab_size` and `end_tokens` are the model's, which may go beyond the tokenizer's.
  Constraints(const Tokenizer& tokenizer, int vocab_size, std::span<const int32_t> end_tokens);

  // Throws as GrammarCache::Get does. A plan that only guards calls which the model may choose to
  // make is never refused: without a grammar it gives null.
  std::shared_ptr<const Grammar> Compile(const ConstraintPlan& plan,
                                         const std::stop_token& stop = {});

  // Compiles, and checks the plan's opening within a time limit. The grammar is for the choices of
  // one request, and its constraints are fit for the engine's thread.
  std::shared_ptr<const Grammar> Prepare(const ConstraintPlan& plan, const std::stop_token& stop);
  // Prepare would return at once.
  bool IsReady(const ConstraintPlan& plan) const;

  // The constraint on what follows `output`, the reply so far.
  std::unique_ptr<TokenConstraint> Start(const ConstraintPlan& plan, const Grammar& grammar,
                                         std::span<const int32_t> output) const;

 private:
  const Tokenizer& tokenizer_;
  int vocab_size_;
  std::vector<int32_t> end_tokens_;
  // Made on first use, since it sorts the vocabulary.
  std::once_flag compiler_made_;
  std::shared_ptr<const GrammarCompiler> compiler_;
  GrammarCache cache_;
};

}  // namespace hadal
