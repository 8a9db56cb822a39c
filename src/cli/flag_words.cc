#include "cli/flag_words.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "base/ascii.h"
#include "base/error.h"
#include "cli/spelling.h"

namespace hadal {
namespace {

bool LooksLikeFlag(const std::string& word) { return word.size() > 1 && word.starts_with('-'); }

// Not a negative number, nor text that happens to open with dashes.
bool LooksLikeLongFlag(const std::string& word) {
  return word.starts_with("--") && word.substr(0, word.find('=')).find(' ') == std::string::npos;
}

bool NamesModel(const FlagUse& use) {
  const ForeignFlags* foreign = FindForeignFlags(use.name);
  return use.name == "--model-path" || (foreign != nullptr && foreign->text == "--model-path");
}

// A flag with several values takes MODEL too, as in `--api-key KEY MODEL`. Only a path or a Hub id
// is taken back, since another word may be a key, which an error about the model would show.
void TakeBackModel(const std::vector<size_t>& with_spare_words, SplitLine& line) {
  if (!line.positionals.empty() || std::ranges::any_of(line.flags, NamesModel)) return;
  for (auto index = with_spare_words.rbegin(); index != with_spare_words.rend(); ++index) {
    std::vector<std::string>& values = line.flags[*index].values;
    std::error_code error;
    if (std::ranges::count(values.back(), '/') > 0 ||
        std::filesystem::exists(values.back(), error)) {
      line.positionals.push_back(values.back());
      return values.pop_back();
    }
  }
}

}  // namespace

std::optional<Takes> FlagVocabulary::Find(const std::string& name) const {
  if (own.contains(name)) {
    // vLLM takes several, of which the first counts where Hadal has a use for only one.
    return name == "--served-model-name" || name == "--api-key" ? Takes::kValues : own.at(name);
  }
  if (const ForeignFlags* foreign = FindForeignFlags(name)) return foreign->takes;
  if (!of_serve.contains(name)) return std::nullopt;
  return name == "--served-model-name" ? Takes::kValues : of_serve.at(name);
}

void FlagVocabulary::FailOnUnknown(const std::string& name) const {
  std::vector<std::string> names;
  names.reserve(own.size());
  for (const auto& [known, takes] : own) names.push_back(known);
  for (const ForeignFlags& flags : AllForeignFlags()) {
    for (const std::string_view known : WordsOf(flags.names)) {
      if (known.starts_with("--") && !known.ends_with('*')) names.emplace_back(known);
    }
  }
  std::erase(names, name);
  const std::string suggestion = SuggestName(name, names);
  Fail(ErrorCode::kInvalidArgument, "{} is not a flag of {}{}", name, command,
       suggestion.empty() ? fmt::format("; see {} --help", command) : suggestion);
}

std::string NormalFlagName(const std::string& name) {
  if (!name.starts_with("--")) return name;
  const size_t dot = std::min(name.find('.'), name.size());
  std::string normal = AsciiLower(name.substr(0, dot));
  std::ranges::replace(normal, '_', '-');
  return normal + name.substr(dot);
}

std::string OppositeFlagName(const std::string& name) {
  if (name.starts_with("--no-")) return "--" + name.substr(5);
  return name.starts_with("--") ? "--no-" + name.substr(2) : "";
}

SplitLine SplitWords(std::span<const std::string> words, const FlagVocabulary& vocabulary) {
  SplitLine line;
  std::vector<size_t> with_spare_words;
  bool flags_are_over = false;
  for (size_t next = 0; next < words.size();) {
    const std::string& word = words[next++];
    if (word == "--" && !flags_are_over) {
      flags_are_over = true;
      continue;
    }
    if (flags_are_over || !LooksLikeFlag(word)) {
      line.positionals.push_back(word);
      continue;
    }
    const size_t equals = word.find('=');
    FlagUse& use = line.flags.emplace_back(FlagUse{NormalFlagName(word.substr(0, equals))});
    const std::string name = use.name.substr(0, use.name.find('.'));
    std::optional<Takes> takes = vocabulary.Find(name);
    if (!takes && vocabulary.Find(OppositeFlagName(name)) == Takes::kNothing) {
      takes = Takes::kNothing;
    }
    if (!takes) vocabulary.FailOnUnknown(name);
    if (equals != std::string::npos) {
      use.values.push_back(word.substr(equals + 1));
      continue;
    }
    if (takes == Takes::kValue || takes == Takes::kValues) {
      if (next == words.size() || LooksLikeLongFlag(words[next])) {
        Fail(ErrorCode::kInvalidArgument, "{} needs a value", use.name);
      }
      use.values.push_back(words[next++]);
    }
    if (takes == Takes::kValues || takes == Takes::kAnything) {
      const size_t first = next;
      while (next < words.size() && !LooksLikeFlag(words[next]))
        use.values.push_back(words[next++]);
      if (next > first) with_spare_words.push_back(line.flags.size() - 1);
    }
  }
  TakeBackModel(with_spare_words, line);
  return line;
}

}  // namespace hadal
