// What the content of a reply must be.
#pragma once

#include <string>
#include <vector>

namespace hadal {

struct AnswerFormat {
  enum class Kind { kText, kJsonSchema, kRegex, kEbnf, kChoice };

  Kind kind = Kind::kText;
  std::string source;                // The schema, pattern or grammar.
  std::vector<std::string> choices;  // With kChoice.
  bool strict = true;                // Refuse it, rather than enforce only a part of it.
  std::string written;               // The start of the answer, if the prompt holds one.
};

}  // namespace hadal
