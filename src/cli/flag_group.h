// Declares typed flags under one heading of a subcommand's help, without CLI11's heavy header.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/ascii.h"
#include "base/error.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace hadal {

// Both throw Error for a value outside the range.
double ParseNumber(const std::string& text, double min, double max);
// As in vLLM, 32k is 32,000 and 32K is 32,768.
int ParseCount(const std::string& text, int min, double max = 2e9);
std::vector<int> ParseCounts(const std::vector<std::string>& items);

// Returns read(), and puts the flag's name before the message of an Error.
template <typename Read>
auto NamingFlag(const std::string& name, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    Fail(error.code(), "{}: {}", name, error.what());
  }
}

class FlagGroup {
 public:
  using Setter = std::function<void(const std::string&)>;

  // Help leaves out a group whose heading is empty.
  FlagGroup(CLI::App& app, const char* heading) : app_(app), heading_(heading) {}

  // A later value replaces an earlier one. `variable` names an environment variable that stands in.
  CLI::Option* Value(const std::string& name, const std::string& kind, const char* help,
                     const Setter& set, const char* variable = nullptr);
  // Takes one or more words, and may be repeated. `add` gets each.
  void Values(const std::string& name, const std::string& kind, const char* help, const Setter& add,
              const char* variable = nullptr);

  template <typename Target>
  CLI::Option* Text(const char* name, const char* kind, const char* help, Target& target) {
    return Value(name, kind, help, [&target](const std::string& text) { target = text; });
  }

  template <typename Target>
  void Count(const char* name, const char* help, Target& target, int min = 1) {
    Value(name, "N", help, [&target, min](const std::string& text) {
      // The other servers spell "no fixed value" in these two ways.
      if (text != "-1" && text != "auto") target = ParseCount(text, min);
    });
  }

  // Items are separated by commas.
  void List(const char* name, const char* kind, const char* help,
            const std::function<void(const std::vector<std::string>&)>& set);
  void Counts(const char* name, const char* help, std::vector<int>& target);
  void Seconds(const char* name, const char* help, std::chrono::milliseconds& target);
  void Switch(const char* name, const char* help, bool& target, bool value);

  // Where several names have one value, help shows the first.
  template <typename Enum>
  void OneOf(const char* name, const char* help, Enum& target,
             const std::vector<std::pair<std::string, Enum>>& choices) {
    std::string names;
    for (size_t i = 0; i < choices.size(); ++i) {
      if (i == 0) names = choices[i].first;
      if (i > 0 && choices[i].second != choices[i - 1].second) names += "|" + choices[i].first;
    }
    Value(name, names, help, [&target, choices, names](const std::string& text) {
      for (const auto& [choice, value] : choices) {
        if (choice != AsciiLower(text)) continue;
        target = value;
        return;
      }
      Fail(ErrorCode::kUnsupported, "expected {}, found '{}'", names, text);
    });
  }

 private:
  CLI::App& app_;
  const char* heading_;
};

}  // namespace hadal
