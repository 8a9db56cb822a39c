// The pieces that grammars are made of. A rule is the JSON of a format in XGrammar's structural
// tags, and matches marked text (reply/marked_text.h). Marks are not UTF-8, so only a Literal can
// match one: no string, however free, can swallow the markup that closes it.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

inline constexpr size_t kMaxPatternBytes = 8 << 10;
inline constexpr size_t kMaxSchemaBytes = 128 << 10;  // And an EBNF grammar's.
inline constexpr size_t kMaxRuleBytes = 2 << 20;

namespace rule {

using Rule = std::string;

// Each throws kInvalidArgument if it is over a limit above.
Rule Literal(std::string_view text);
Rule Regex(std::string_view pattern);
Rule Ebnf(std::string_view grammar);
// One that was written from a schema, and may be longer than a client's.
Rule OwnEbnf(std::string_view grammar);

Rule Sequence(const std::vector<Rule>& parts);
Rule AnyOf(const std::vector<Rule>& options);
Rule Optional(const Rule& part);
Rule Repeated(const Rule& part);  // Any number of times.

void CheckSize(std::string_view what, size_t bytes, size_t limit);

}  // namespace rule
}  // namespace hadal
