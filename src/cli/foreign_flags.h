// Lets a launch line written for SGLang or vLLM start Hadal.
#pragma once

#include <string>
#include <vector>

namespace hadal {

struct TranslatedLine {
  std::vector<std::string> arguments;
  std::vector<std::string> notes;  // One for each reason that flags were dropped.
};

// Renames aliases, and drops the flags that have no meaning here. Throws kUnsupported, naming the
// flag, for one that asks for something that Hadal lacks. Other arguments pass through.
TranslatedLine TranslateForeignFlags(const std::vector<std::string>& arguments);

}  // namespace hadal
