// Turns a client's JSON schema into a rule. Each function throws kInvalidArgument for a schema that
// is malformed or too large, and if it is strict, for a keyword that a grammar cannot enforce.
#pragma once

#include <string_view>

#include "text/grammar/rules.h"

namespace hadal {

struct SchemaText {
  std::string_view json;
  bool strict = false;
};

rule::Rule JsonValueRule(const SchemaText& schema);
// The arguments of a call, as a JSON object.
rule::Rule JsonArgumentsRule(const SchemaText& schema);
// The same as DSML parameters, each on a line. `mark` stands for DSML's token.
rule::Rule DsmlArgumentsRule(const SchemaText& schema, std::string_view mark);

}  // namespace hadal
