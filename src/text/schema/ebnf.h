// Collects the rules of a grammar in XGrammar's EBNF, and writes those for strings.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/schema/automaton.h"
#include "text/schema/shape.h"

namespace hadal {

// An expression in EBNF. Nothing if no text fits.
using Expression = std::optional<std::string>;

// How a string's characters are written, and what follows the last of them.
struct StringSpelling {
  bool escaped = false;  // As in JSON.
  std::string_view end;  // One character, or none.

  auto operator<=>(const StringSpelling&) const = default;
};

inline constexpr StringSpelling kJsonSpelling = {.escaped = true, .end = "\""};

class Ebnf {
 public:
  explicit Ebnf(Allowance& allowance) : allowance_(allowance) {}

  static std::string Literal(std::string_view text);
  // `part` is a name or is in brackets.
  static std::string Repeat(const std::string& part, CountRange count);

  // These give a rule's name. The same body gives the same rule.
  std::string Add(const std::string& body);
  Expression AnyOf(const std::vector<Expression>& options);
  std::string Reserve();
  void Define(const std::string& name, const std::string& body);

  // These two match a string's characters and its end.
  Expression Text(const Automaton& automaton, StringSpelling spelling);
  Expression TextOfLength(CountRange length, StringSpelling spelling);

  std::string Grammar(const std::string& root) const { return "root ::= " + root + "\n" + rules_; }

 private:
  std::vector<std::string> Spellings(const CharSet& chars, StringSpelling spelling);
  std::string Escape(const CharSet& chars);

  Allowance& allowance_;
  std::string rules_;
  int num_rules_ = 0;
  std::map<std::string, std::string> names_;  // By body.
  std::map<std::pair<StringSpelling, Automaton>, std::string> texts_;
};

}  // namespace hadal
