#include "text/grammar/schema_rule.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/scan.h"
#include "text/schema/pattern.h"
#include "text/schema/value_grammar.h"

namespace hadal {
namespace {

using MaybeRule = std::optional<rule::Rule>;  // Nothing if no text fits.

MaybeRule GrammarRule(ValueGrammar& grammar, const Expression& root) {
  return root ? MaybeRule(rule::OwnEbnf(grammar.ebnf().Grammar(*root))) : std::nullopt;
}

MaybeRule AnyOfRules(const std::vector<MaybeRule>& options) {
  std::vector<rule::Rule> possible;
  for (const MaybeRule& option : options) {
    if (option) possible.push_back(*option);
  }
  return possible.empty() ? std::nullopt : MaybeRule(rule::AnyOf(possible));
}

MaybeRule JsonRule(Schema& schema, unsigned types) {
  ValueGrammar grammar(schema);
  std::vector<Expression> options;
  for (ValueShape& shape : schema.Shapes({&schema.root()})) {
    shape.types &= types;
    options.push_back(grammar.Value(shape, types));
  }
  return GrammarRule(grammar, grammar.ebnf().AnyOf(options));
}

// In DSML each argument is a tag of its own, and a string is written bare. EBNF cannot spell a
// mark, so each value is a grammar of its own between literals.
class DsmlArguments {
 public:
  DsmlArguments(Schema& schema, std::string_view mark) : schema_(schema), mark_(mark) {}

  MaybeRule Arguments() {
    std::vector<MaybeRule> options;
    for (const ValueShape& shape : schema_.Shapes({&schema_.root()})) {
      if ((shape.types & json_type::kObject) == 0) continue;
      if (shape.ListedValues()) schema_.CannotEnforce("top-level const or enum");
      const auto plan = PlanObject(schema_, shape, /*with_further_beside_listed=*/false);
      if (plan) options.push_back(Parameters(*plan));
    }
    return AnyOfRules(options);
  }

 private:
  MaybeRule Parameters(const ObjectPlan& plan) {
    const int64_t num_required = std::ranges::count_if(plan.members, &ObjectPlan::Member::required);
    if (!plan.count.Holds(num_required) ||
        !plan.count.Holds(plan.further.empty() ? std::ssize(plan.members) : kUnlimited)) {
      schema_.CannotEnforce("top-level minProperties or maxProperties");
    }
    std::vector<rule::Rule> parts;
    for (const auto& [name, schemas, required] : plan.members) {
      if (Contains(name, "\"")) {
        Fail(ErrorCode::kInvalidArgument, "a parameter's name cannot hold a quotation mark");
      }
      const MaybeRule parameter = Parameter(rule::Literal(name + '"'), schemas);
      if (!parameter && required) return std::nullopt;
      if (parameter) parts.push_back(required ? *parameter : rule::Optional(*parameter));
    }
    std::vector<MaybeRule> further;
    for (const auto& [names, schemas] : plan.further) {
      ValueGrammar grammar(schema_);
      const Automaton spellable =
          Intersection(names, schema_.Pattern(R"(^[^"<>\n]+$)"), schema_.allowance());
      const MaybeRule name = GrammarRule(grammar, grammar.ebnf().Text(spellable, {.end = "\""}));
      if (name) further.push_back(Parameter(*name, schemas));
    }
    if (const MaybeRule any = AnyOfRules(further)) parts.push_back(rule::Repeated(*any));
    return rule::Sequence(parts);
  }

  // `name` includes its closing quote, and each value the "<" of the closing tag.
  MaybeRule Parameter(const rule::Rule& name, const Conjunction& schemas) {
    ValueGrammar grammar(schema_);
    std::vector<Expression> strings;
    std::vector<Expression> others;
    for (const ValueShape& shape : schema_.Shapes(schemas)) {
      others.push_back(grammar.Value(shape, json_type::kAny & ~json_type::kString));
      if (const std::optional<Conjunction> values = schema_.Values(shape)) {
        for (const SchemaNode* value : *values) {
          if (value->is_string())
            strings.emplace_back(Ebnf::Literal(value->get<std::string>() + '<'));
        }
      } else if ((shape.IntendedTypes() & json_type::kString) != 0) {
        strings.push_back(grammar.Text(shape, {.end = "<"}));
      }
    }
    Ebnf& ebnf = grammar.ebnf();
    Expression string = ebnf.AnyOf(strings);
    Expression other = ebnf.AnyOf(others);
    if (string) string = Ebnf::Literal(R"( string="true">)") + " " + *string;
    if (other) other = fmt::format(R"({} {} "<")", Ebnf::Literal(R"( string="false">)"), *other);
    const MaybeRule value = GrammarRule(grammar, ebnf.AnyOf({string, other}));
    if (!value) return std::nullopt;
    return rule::Sequence({rule::Literal(fmt::format("<{}parameter name=\"", mark_)), name, *value,
                           rule::Literal(fmt::format("/{}parameter>\n", mark_))});
  }

  Schema& schema_;
  std::string_view mark_;
};

template <typename Convert>
rule::Rule ToRule(const SchemaText& text, Allowance& allowance, std::string_view what,
                  Convert convert) {
  try {
    Schema schema(text, allowance);
    MaybeRule result = convert(schema);
    if (!result) Fail(ErrorCode::kInvalidArgument, "no {} fits the schema", what);
    return std::move(*result);
  } catch (const SchemaNode::exception& error) {
    std::string_view message = error.what();
    Take(message, message.find(' ') + 1);  // The library's number for the error.
    Fail(ErrorCode::kInvalidArgument, "the schema is malformed: {:.200}", message);
  }
}

}  // namespace

rule::Rule JsonValueRule(const SchemaText& text) {
  Allowance allowance;
  return ToRule(text, allowance, "value",
                [](Schema& schema) { return JsonRule(schema, json_type::kAny); });
}

// XGrammar follows long counted repeats, which our automata are too small for, but it takes a
// Unicode property for its spelling and has no lookaheads.
rule::Rule RegexRule(std::string_view pattern) {
  rule::CheckSize("the regex", pattern.size(), kMaxPatternBytes);
  if (std::ranges::none_of(std::array{"\\p{", "\\P{", "(?=", "(?!"},
                           [&](const char* part) { return Contains(pattern, part); })) {
    return rule::Regex(pattern);
  }
  try {
    Allowance allowance;
    Ebnf ebnf(allowance);
    const Expression root = ebnf.Text(WholeMatchAutomaton(pattern, allowance), {});
    if (!root) throw Unenforceable("it matches nothing");
    return rule::OwnEbnf(ebnf.Grammar(*root));
  } catch (const Unenforceable& error) {
    Fail(ErrorCode::kInvalidArgument, "the regex cannot be enforced: {}", error.what());
  }
}

rule::Rule JsonArgumentsRule(const SchemaText& text, Allowance& allowance) {
  return ToRule(text, allowance, "object",
                [](Schema& schema) { return JsonRule(schema, json_type::kObject); });
}

rule::Rule DsmlArgumentsRule(const SchemaText& text, std::string_view mark, Allowance& allowance) {
  return ToRule(text, allowance, "object",
                [mark](Schema& schema) { return DsmlArguments(schema, mark).Arguments(); });
}

}  // namespace hadal
