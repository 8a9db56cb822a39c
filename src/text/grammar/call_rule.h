// The grammar of a block of tool calls, as prompt/call_writer.h writes one.
#pragma once

#include <string>
#include <string_view>

#include "text/grammar/rules.h"
#include "text/output_parser.h"
#include "text/tokenizer.h"

namespace hadal {

// Whose arguments are held to their schema. Those of the other tools may be any object.
enum class HeldTools { kAll, kStrict, kNone };

// The text that opens a block. It ends with a mark, if the vocabulary has the token.
std::string BlockOpening(const Tokenizer& tokenizer, CallSyntax syntax);

// The rest of the block. Throws kInvalidArgument as grammar/schema_rule.h does.
rule::Rule BlockRule(const Tokenizer& tokenizer, const ReplySyntax& reply, HeldTools held);

}  // namespace hadal
