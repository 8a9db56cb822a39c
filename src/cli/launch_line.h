// Turns a launch line for SGLang, vLLM or llama.cpp, with its config file, into Hadal's own flags.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/flag_words.h"

namespace hadal {

struct TranslatedLine {
  std::vector<std::string> arguments;  // The positionals, and then only flags in `own`.
  std::vector<std::string> notes;      // One for each reason that flags were dropped.
};

// `words` follow the subcommand. Throws kUnsupported, naming the flag, for one that asks for
// something that Hadal lacks, and kInvalidArgument for one that is unknown or malformed.
TranslatedLine TranslateLaunchLine(std::span<const std::string> words,
                                   const FlagVocabulary& vocabulary);

}  // namespace hadal
