// Parses ECMAScript's regular expressions, and the few spellings in which Python's differ.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/schema/automaton.h"

namespace hadal {

struct PatternNode {
  enum class Kind { kSequence, kChoice, kChar, kRepeat, kStart, kEnd, kAhead, kNotAhead };

  Kind kind = Kind::kSequence;
  std::vector<PatternNode> parts;
  CharSet chars;      // With kChar.
  int64_t least = 0;  // These two with kRepeat.
  int64_t most = kUnlimited;
};

// The root is a choice among sequences. Throws Unenforceable.
PatternNode ParsePattern(std::string_view pattern, Allowance& allowance);

}  // namespace hadal
