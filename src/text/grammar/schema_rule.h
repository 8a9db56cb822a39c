// Turns a client's JSON schema into a rule. Each function throws kInvalidArgument for a schema that
// is malformed or too large, and if it is strict, for a keyword that a grammar cannot enforce.
#pragma once

#include <string_view>

#include "text/grammar/rules.h"
#include "text/schema/schema.h"

namespace hadal {

rule::Rule JsonValueRule(const SchemaText& text);
// The texts that a client's regex matches as a whole.
rule::Rule RegexRule(std::string_view pattern);

// The arguments of a call, as a JSON object. A request's tools share one allowance.
rule::Rule JsonArgumentsRule(const SchemaText& text, Allowance& allowance);
// The same as DSML parameters, each on a line. `mark` stands for DSML's token.
rule::Rule DsmlArgumentsRule(const SchemaText& text, std::string_view mark, Allowance& allowance);

}  // namespace hadal
