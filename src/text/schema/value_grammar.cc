#include "text/schema/value_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "text/schema/numbers.h"

namespace hadal {
namespace {

Expression Then(const Expression& first, const Expression& second) {
  return first && second ? Expression(*first + " " + *second) : std::nullopt;
}

Expression OnlyIf(bool condition, const Expression& expression) {
  return condition ? expression : std::nullopt;
}

// What is left of `count` once `done` have been written.
CountRange CountAfter(CountRange count, int64_t done) {
  return {std::max<int64_t>(count.least - done, 0),
          count.most == kUnlimited ? kUnlimited : count.most - done};
}

}  // namespace

// A schema that refers to itself gets its name when it is met again.
Expression ValueGrammar::Value(Conjunction schemas) {
  constexpr int kMaxDepth = 256;
  std::set<const SchemaNode*> seen;
  std::erase_if(schemas,
                [&](const SchemaNode* node) { return *node == true || !seen.insert(node).second; });
  const auto [entry, is_new] = known_.try_emplace(schemas);
  Known& known = entry->second;
  if (!is_new) {
    if (!known.finished && !known.name) known.name = ebnf_.Reserve();
    return known.name;
  }
  if (++depth_ > kMaxDepth) {
    Fail(ErrorCode::kInvalidArgument, "the schema's values nest over {} levels", kMaxDepth);
  }
  std::vector<Expression> options;
  for (const ValueShape& shape : schema_.Shapes(schemas))
    options.push_back(Value(shape, json_type::kAny));
  --depth_;
  const Expression body = ebnf_.AnyOf(options);
  if (known.name) ebnf_.Define(*known.name, body.value_or(R"([^\u0000-\U0010ffff])"));
  known = {.finished = true, .name = body};
  return body;
}

Expression ValueGrammar::Value(const ValueShape& shape, unsigned types) {
  std::vector<Expression> options;
  if (const std::optional<Conjunction> values = schema_.Values(shape)) {
    for (const SchemaNode* value : *values) {
      options.push_back(OnlyIf((json_type::Of(*value) & types) != 0, Ebnf::Literal(value->dump())));
    }
    return ebnf_.AnyOf(options);
  }
  types &= shape.IntendedTypes();
  for (const SchemaNode& word : {SchemaNode(), SchemaNode(true), SchemaNode(false)}) {
    const auto rules_out = [&](const SchemaNode* other) { return schema_.Fits(word, {other}); };
    if ((json_type::Of(word) & types) != 0 && std::ranges::none_of(shape.excluded, rules_out)) {
      options.emplace_back(Ebnf::Literal(word.dump()));
    }
  }
  if ((types & json_type::kNumber) != 0) options.push_back(Number(shape, types));
  if ((types & json_type::kString) != 0) {
    options.push_back(Then(Ebnf::Literal("\""), Text(shape, kJsonSpelling)));
  }
  if ((types & json_type::kArray) != 0) options.push_back(Array(shape));
  if ((types & json_type::kObject) != 0) {
    const auto plan = PlanObject(schema_, shape, /*with_further_beside_listed=*/true);
    if (plan) options.push_back(Object(*plan));
  }
  return ebnf_.AnyOf(options);
}

Expression ValueGrammar::Text(const ValueShape& shape, StringSpelling spelling) {
  Allowance& allowance = schema_.allowance();
  std::optional<Automaton> texts;
  const auto narrow_to = [&](Automaton narrower) {
    if (!IsQuickToCompile(narrower)) throw Unenforceable("it needs too many states");
    texts = std::move(narrower);
  };
  schema_.TryTo("pattern", [&] {
    if (std::optional<Automaton> matching = schema_.Texts(shape)) narrow_to(std::move(*matching));
  });
  for (const ValueShape& other : ExcludedShapes(schema_, shape, json_type::kString)) {
    schema_.TryTo("not or oneOf", [&] {
      const Automaton outside = Complement(ExactTexts(schema_, other), allowance);
      narrow_to(Intersection(texts.value_or(AnyText()), outside, allowance));
    });
  }
  const CountRange length = shape.Range("minLength", "maxLength");
  if (!texts) return ebnf_.TextOfLength(length, spelling);
  schema_.TryTo("length beside a pattern",
                [&] { narrow_to(WithLength(*texts, length.least, length.most, allowance)); });
  return ebnf_.Text(*texts, spelling);
}

// XGrammar takes some 30 ms for each state in which almost any token may follow. A schema that is
// not strict would rather be enforced less than wait.
bool ValueGrammar::IsQuickToCompile(const Automaton& automaton) const {
  constexpr char32_t kManyChars = 1000;
  const auto is_broad = [](const Automaton::State& state) {
    return std::ranges::any_of(state.edges, [](const auto& edge) {
      return edge.first.last - edge.first.first > kManyChars;
    });
  };
  return std::ranges::count_if(automaton.states, is_broad) <= (schema_.strict() ? 260 : 66);
}

Expression ValueGrammar::Number(const ValueShape& shape, unsigned types) {
  constexpr std::string_view kWhole = "^-?(0|[1-9][0-9]*)";
  Allowance& allowance = schema_.allowance();
  std::optional<Automaton> conditions;
  schema_.TryTo("bounds or multipleOf", [&] { conditions = schema_.Numbers(shape); });
  const auto rule_out = [&](const Automaton& numbers) {
    conditions =
        Intersection(conditions.value_or(AnyText()), Complement(numbers, allowance), allowance);
  };
  for (const ValueShape& other : ExcludedShapes(schema_, shape, types & json_type::kNumber)) {
    schema_.TryTo("not or oneOf", [&] {
      if (const std::optional<Conjunction> values = schema_.Values(other)) {
        for (const SchemaNode* value : *values) {
          if (!value->is_number()) continue;
          rule_out(NumbersThatAre(Relation::kEqual, DecimalText(*value), allowance));
        }
        return;
      }
      const bool whole = (other.types & json_type::kFraction) == 0;
      rule_out(Intersection(schema_.Numbers(other).value_or(AnyText()),
                            whole ? MultiplesOf("1", allowance) : AnyText(), allowance));
    });
  }
  const std::string_view rest = (types & json_type::kFraction) == 0 ? "$"
                                : conditions                        ? R"((\.[0-9]+)?$)"
                                             : R"((\.[0-9]+)?([eE][+-]?[0-2]?[0-9]?[0-9])?$)";
  Automaton numbers = schema_.Pattern(fmt::format("{}{}", kWhole, rest));
  schema_.TryTo("bounds or multipleOf", [&] {
    if (conditions) numbers = Intersection(numbers, *conditions, allowance);
  });
  return ebnf_.Text(numbers, {});
}

// Without a limit, a model that wants to write something else writes white space for ever.
std::string ValueGrammar::Space() { return ebnf_.Add(R"([ \n\r\t]{0,32})"); }

// As a rule of its own it gets one mask, and not one for each list of members that may follow.
std::string ValueGrammar::Comma() { return ebnf_.Add(R"("," )" + Space()); }

Expression ValueGrammar::Run(const Expression& one, CountRange count, const std::string& close) {
  if (!one || count.most < std::max<int64_t>(count.least, 1)) return std::nullopt;
  const std::string further = ebnf_.Add(*Then(Comma(), one));
  return fmt::format("{} {} {}", *one, Ebnf::Repeat(further, CountAfter(count, 1)), close);
}

// A tuple gets further items only if a keyword asks for them.
Expression ValueGrammar::Array(const ValueShape& shape) {
  for (const ValueShape& other : ExcludedShapes(schema_, shape, json_type::kArray)) {
    const bool always_fits = (other.ConstrainedTypes() & json_type::kArray) == 0 &&
                             !other.ListedValues() && other.excluded.empty();
    if (always_fits) return std::nullopt;
    schema_.CannotEnforce("not, or oneOf with arrays that may overlap,");
  }
  const std::string close = R"("]")";
  const CountRange count = shape.Range("minItems", "maxItems");
  const auto num_leading = static_cast<int64_t>(shape.NumLeadingItems());
  schema_.allowance().Spend(4 * num_leading * shape.facets.size());
  const Conjunction further = shape.ItemSchemas(num_leading);
  Expression items;  // From item i on, of which there is at least one.
  if (num_leading == 0 || !further.empty() || count.least > num_leading) {
    items = Run(Then(Value(further), Space()), CountAfter(count, num_leading), close);
  }
  for (int64_t i = std::min(num_leading, count.most); i-- > 0;) {
    const Expression after = ebnf_.AnyOf({OnlyIf(count.Holds(i + 1), close), Then(Comma(), items)});
    items = Then(Then(Value(shape.ItemSchemas(i)), Space()), after);
  }
  return Then(R"("[" )" + Space(), ebnf_.AnyOf({OnlyIf(count.Holds(0), close), items}));
}

Expression ValueGrammar::Member(const std::string& key, const Conjunction& schemas) {
  return Then(fmt::format(R"({0} {1} ":" {1})", key, Space()), Then(Value(schemas), Space()));
}

Expression ValueGrammar::FurtherMember(const ObjectPlan& plan) {
  std::vector<Expression> options;
  for (const auto& [names, schemas] : plan.further) {
    const Expression value = Member("", schemas);
    if (!value) continue;
    if (!IsQuickToCompile(names)) {
      // Listed members are enough for a valid object, unless it needs more.
      if (plan.members.empty()) schema_.CannotEnforce("propertyNames or patternProperties");
      if (!plan.members.empty()) continue;
    }
    const Automaton& keys = IsQuickToCompile(names) ? names : AnyText();
    options.push_back(Then(Then(Ebnf::Literal("\""), ebnf_.Text(keys, kJsonSpelling)), value));
  }
  return ebnf_.AnyOf(options);
}

// Members are counted only as far as a bound can tell two counts apart.
Expression ValueGrammar::Object(const ObjectPlan& plan) {
  const std::string close = R"("}")";
  const Expression further = FurtherMember(plan);
  const int64_t num_members = std::ssize(plan.members);
  CountRange count = plan.count;
  if (!further && count.most >= num_members) count.most = kUnlimited;
  const int64_t last_count =
      std::min(count.most < kUnlimited ? count.most : count.least, num_members);
  if (last_count < 0) return std::nullopt;
  schema_.allowance().Spend(16 * num_members * (last_count + 1));

  // By the count so far: one member or more, from member i on, and the closing bracket.
  std::vector<Expression> rest(last_count + 1);
  for (int64_t done = 0; done <= last_count; ++done) {
    rest[done] = ebnf_.AnyOf({Run(further, CountAfter(count, done), close)});
  }
  bool may_close = true;
  for (int64_t i = num_members; i-- > 0;) {
    const auto& [name, schemas, required] = plan.members[i];
    const Expression member = Member(Ebnf::Literal(SchemaNode(name).dump()), schemas);
    for (int64_t done = 0; done <= std::min(i, last_count); ++done) {
      const int64_t next = std::min(done + 1, last_count);
      const Expression after =
          ebnf_.AnyOf({OnlyIf(may_close && next >= count.least, close), Then(Comma(), rest[next])});
      // In a rule of its own, the key's mask does not take in the keys of all later members.
      const Expression here = ebnf_.AnyOf({OnlyIf(done < count.most, Then(member, after))});
      rest[done] = ebnf_.AnyOf({here, OnlyIf(!required, rest[done])});
    }
    may_close = may_close && !required;
  }
  return Then(R"("{" )" + Space(),
              ebnf_.AnyOf({OnlyIf(may_close && count.least == 0, close), rest[0]}));
}

}  // namespace hadal
