#include "cli/flag_group.h"

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdlib>
#include <map>
#include <sstream>

namespace hadal {
namespace {

constexpr double kMaxSeconds = 1e7;

FlagGroup::Setter NamingFlagInErrors(const std::string& name, const FlagGroup::Setter& set) {
  return [name, set](const std::string& text) { NamingFlag(name, [&] { set(text); }); };
}

}  // namespace

double ParseNumber(const std::string& text, double min, double max) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0' || !(value >= min && value <= max)) {
    Fail(ErrorCode::kInvalidArgument, "expected a number from {} to {}, found '{}'", min, max,
         text);
  }
  return value;
}

int ParseCount(const std::string& text, int min, double max) {
  const std::map<std::string, double> units = {
      {"", 1}, {"k", 1e3}, {"K", 0x1p10}, {"m", 1e6}, {"M", 0x1p20}};
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const double value = units.contains(end) && end != text.c_str() ? number * units.at(end) : NAN;
  if (!(value >= min && value <= max) || value != std::floor(value)) {
    Fail(ErrorCode::kInvalidArgument, "expected an integer from {} to {}, found '{}'", min, max,
         text);
  }
  return static_cast<int>(value);
}

std::vector<int> ParseCounts(const std::vector<std::string>& items) {
  std::vector<int> counts;
  counts.reserve(items.size());
  for (const std::string& item : items) counts.push_back(ParseCount(item, 1));
  return counts;
}

CLI::Option* FlagGroup::Value(const std::string& name, const std::string& kind, const char* help,
                              const Setter& set, const char* variable) {
  CLI::Option* option =
      app_.add_option_function<std::string>(name, NamingFlagInErrors(name, set), help);
  if (variable != nullptr) option->envname(variable);
  return option->type_name(kind)->take_last()->group(heading_);
}

void FlagGroup::Values(const std::string& name, const std::string& kind, const char* help,
                       const Setter& add, const char* variable) {
  const auto add_all = [add = NamingFlagInErrors(name, add)](const std::vector<std::string>& all) {
    for (const std::string& text : all) add(text);
  };
  CLI::Option* option = app_.add_option_function<std::vector<std::string>>(name, add_all, help);
  if (variable != nullptr) option->envname(variable);
  option->type_name(kind)->group(heading_);
}

void FlagGroup::List(const char* name, const char* kind, const char* help,
                     const std::function<void(const std::vector<std::string>&)>& set) {
  Value(name, kind, help, [set](const std::string& text) {
    std::vector<std::string> items;
    std::istringstream stream(text + ",");
    for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
    set(items);
  });
}

void FlagGroup::Counts(const char* name, const char* help, std::vector<int>& target) {
  List(name, "N,...", help,
       [&target](const std::vector<std::string>& items) { target = ParseCounts(items); });
}

void FlagGroup::Seconds(const char* name, const char* help, std::chrono::milliseconds& target) {
  Value(name, "SECONDS", help, [&target](const std::string& text) {
    target = std::chrono::milliseconds(std::lround(1000 * ParseNumber(text, 0.01, kMaxSeconds)));
  });
}

void FlagGroup::Switch(const char* name, const char* help, bool& target, bool value) {
  app_.add_flag_callback(name, [&target, value] { target = value; }, help)->group(heading_);
}

}  // namespace hadal
