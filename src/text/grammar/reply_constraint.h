// Applies a grammar to the part of a reply that it is for. Reasoning is always free.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/token_constraint.h"
#include "text/grammar/matcher.h"
#include "text/output_parser.h"
#include "text/tokenizer.h"

namespace hadal {

// Where in a reply a grammar takes over.
struct GrammarScope {
  ReplyStart start = ReplyStart::kVerbatim;
  // If set, the answer is free until this token opens a block of calls, and the grammar is for what
  // follows it. Otherwise it is for the whole answer, and the reply cannot end without one.
  std::optional<int32_t> trigger;
  bool trigger_follows_bracket = false;  // It counts only right after "<".
};

// The constraint borrows the tokenizer.
std::unique_ptr<TokenConstraint> ConstrainReply(const Tokenizer& tokenizer,
                                                const std::vector<int32_t>& end_tokens,
                                                const Grammar& grammar, const GrammarScope& scope);

}  // namespace hadal
