// Which flags a subcommand understands, and how the words of a line divide among them.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/config_file.h"
#include "cli/foreign_flags.h"

namespace hadal {

struct FlagVocabulary {
  std::string command;  // Such as "hadal serve".
  std::map<std::string, Takes> own;
  std::map<std::string, Takes> of_serve;  // Let through, so that one line does for all commands.
  size_t num_files = 0;                   // Positionals after MODEL.

  // Hadal's own flags come before the other servers'. Nothing for an unknown name.
  std::optional<Takes> Find(const std::string& name) const;
  // Throws kInvalidArgument, with a suggestion if a name is near.
  [[noreturn]] void FailOnUnknown(const std::string& name) const;
};

// In lower case and with hyphens, up to the dot after which vLLM names a field of a JSON value.
std::string NormalFlagName(const std::string& name);
// --x for --no-x, and the reverse.
std::string OppositeFlagName(const std::string& name);

struct SplitLine {
  std::vector<std::string> positionals;
  std::vector<FlagUse> flags;
};

// Throws Error for an unknown flag or a missing value. Its message holds no value.
SplitLine SplitWords(std::span<const std::string> words, const FlagVocabulary& vocabulary);

}  // namespace hadal
