// JSON Schema's patterns, which are ECMAScript's regular expressions, and its string formats.
#pragma once

#include <optional>
#include <string_view>

#include "text/schema/automaton.h"

namespace hadal {

// The strings in which `pattern` matches somewhere. Throws Unenforceable for a malformed pattern,
// and for back-references, word boundaries, flags and lookarounds other than after a leading "^".
Automaton PatternAutomaton(std::string_view pattern, Allowance& allowance);
// The strings that it matches as a whole.
Automaton WholeMatchAutomaton(std::string_view pattern, Allowance& allowance);

// The pattern of the usual spellings of a format. Nothing for a format that only describes.
std::optional<std::string_view> FormatPattern(std::string_view format);

}  // namespace hadal
